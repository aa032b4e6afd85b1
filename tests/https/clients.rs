//! The library and `rocewell bench`.

use rocewell::ErrorKind;

use super::*;

#[test]
fn objects_move_by_https_and_by_rdma_with_https_requests() {
    let site = https_site();
    let (appliance, memory, data) = (serve(&site), Memory::new(4 << 20).unwrap(), random(3_000_001));
    for (way, transport) in [("https", "HTTPS"), ("rdma+https", "RDMA")] {
        let bucket = Bucket::open(&bucket_url(&site, way), &memory, &options(&site, "ca.pem")).unwrap();
        let mut buffer = memory.buffer(data.len()).unwrap();
        buffer.copy_from_slice(&data);
        assert_eq!(bucket.put(way, &buffer, data.len()).unwrap().by_rdma, transport == "RDMA");
        buffer.fill(0);
        assert_eq!(bucket.get("https", 0, &mut buffer).unwrap().by_rdma, transport == "RDMA");
        assert!(*buffer == *data && bucket.transport().starts_with(transport));
        assert_eq!(bucket.get("absent", 0, &mut buffer).unwrap_err().kind(), ErrorKind::NotFound);
    }
    expect_nothing_held(&appliance);
    assert!(!site.log().contains("TLS"), "{}", site.log());
}

#[test]
fn a_server_that_cannot_prove_its_name_is_refused() {
    let site = https_site();
    issue(&site, "expired.pem", (-9, -1));
    let appliance = serve(&site);
    let refused = |ca, kind, cause| {
        let error = open(&site, ca).unwrap_err();
        expect_in(&error.to_string(), cause);
        assert_eq!(error.kind(), kind, "{error}");
    };
    refused("expired.pem", ErrorKind::PermissionDenied, "expired");
    issue(&site, "other.pem", (-1, 90));
    done(&site, "POST reload", NONE);
    refused("ca.pem", ErrorKind::PermissionDenied, "from no CA that is trusted");
    expect_logged(
        &site,
        "client refused: a TLS handshake failed: the client does not accept the certificate (UnknownCA)",
    );
    refused("absent.pem", ErrorKind::InvalidInput, "absent.pem");
    refused("key.pem", ErrorKind::InvalidInput, "holds no certificate");

    // As `openssl req -x509` makes them: it signs itself, and is marked as a CA's.
    let sign_itself = |mut parameters: CertificateParams| {
        let key = KeyPair::generate().unwrap();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        fs::write(site.path("cert.pem"), parameters.self_signed(&key).unwrap().pem()).unwrap();
        fs::write(site.path("key.pem"), key.serialize_pem()).unwrap();
        appliance.crash("control");
    };
    sign_itself(parameters(&site, (-1, 90)));
    open(&site, "cert.pem").unwrap();
    refused("other.pem", ErrorKind::PermissionDenied, "from no CA that is trusted");
    sign_itself(parameters(&site, (-9, -1)));
    refused("cert.pem", ErrorKind::PermissionDenied, "expired");
    sign_itself(CertificateParams::new(["another.example".to_owned()]).unwrap());
    refused("cert.pem", ErrorKind::PermissionDenied, "not valid for name");
}

#[test]
fn a_host_name_is_what_the_certificate_must_have() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let site = s3_site(&[
        &format!("[[listener]]\nprotocol = 's3'\naddress = '127.0.0.1:{port}'\nrdma = false\n"),
        FILES,
    ]);
    let issued = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    fs::write(site.path("cert.pem"), issued.cert.pem()).unwrap();
    fs::write(site.path("key.pem"), issued.signing_key.serialize_pem()).unwrap();
    let (_appliance, memory) = (serve(&site), Memory::new(4096).unwrap());
    let open = |host| {
        Bucket::open(&format!("s3+https://{host}:{port}/models"), &memory, &options(&site, "cert.pem"))
    };
    open("localhost").unwrap();
    expect_in(&open("127.0.0.1").unwrap_err().to_string(), "not valid for name");

    let plain = Bucket::open(&bucket_url(&site, "https"), &memory, &options(&site, "cert.pem"));
    expect_in(&plain.unwrap_err().to_string(), "does not speak HTTPS");
}

#[test]
fn the_bench_trusts_its_flag_or_else_the_aws_variable_or_else_the_system() {
    let site = https_site();
    issue(&site, "right.pem", (-1, 90));
    let _appliance = serve(&site);
    let bench = |way, flag: Option<&str>, variable: &str, system: &str| {
        let mut command = rocewell();
        command.current_dir(site.path("")).env_clear().envs([
            ("AWS_ACCESS_KEY_ID", "writer"),
            ("AWS_SECRET_ACCESS_KEY", SECRET),
            ("AWS_CA_BUNDLE", variable),
            ("SSL_CERT_FILE", system),
        ]);
        command.args(["bench", &bucket_url(&site, way), "--once", "--verify", "--depth=2"]);
        command.args(flag.map(|file| format!("--ca-bundle={file}"))).output().unwrap()
    };
    for (way, flag, variable, system) in [
        ("https", Some("right.pem"), "ca.pem", "ca.pem"),
        ("rdma+https", None, "right.pem", "ca.pem"),
        ("https", None, "", "right.pem"),
    ] {
        let output = bench(way, flag, variable, system);
        assert!(output.status.success(), "{output:?}");
    }
    expect_in(&refusal(bench("https", None, "ca.pem", "right.pem")), "from no CA that is trusted");
    expect_in(&refusal(bench("https", None, "", "ca.pem")), "from no CA that is trusted");
    expect_in(&refusal(bench("http", None, "", "")), "this port speaks HTTPS only");
}
