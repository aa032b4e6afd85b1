//! Each way for a client of S3, of Arrow or of the admin API to be refused.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use rocewell::Memory;
use rocewell::object::{Bucket, Options};
use support::s3::*;

use crate::{expect_refusal, list};

const WRONG: &str = "not-the-secret-of-any-key";
const SMALL: &str = "[[bucket]]\nname = 'small'\npath = 'small'\nquota = '4KiB'\n\
    [[access_key]]\nid = 'tight'\nsecret_file = 'secret'\nbuckets.small = 'read-write'\n";

fn arrow(site: &Site, key: &str, secret: &str, ticket: &str) {
    let mut command = rocewell();
    command.arg("arrow").arg(format!("arrow://{}/{ticket}", site.address(4430)));
    refusal(command.envs([("AWS_ACCESS_KEY_ID", key), ("AWS_SECRET_ACCESS_KEY", secret)]).output().unwrap());
}

#[test]
fn by_s3() {
    let site = s3_site(&[SMALL]);
    let appliance = serve(&site);
    let (none, memory) = (Headers::default(), Memory::new(4096).unwrap());
    let foreign = Headers::default().with("x-rdma-info", "0");
    for (code, key, request, headers, body) in [
        ("no-such-access-key", "nobody", "GET /models/a", &none, &[][..]),
        ("access-denied", "reader", "PUT /models/a", &none, &[]),
        ("no-such-bucket", "reader", "GET /modles/a", &none, &[]),
        ("no-space", "tight", "PUT /small/a", &none, &[0; 8192]),
        ("unsupported", "writer", "GET /models/a?versionId=7", &none, &[]),
        ("rdma-declined", "writer", "GET /models/a", &foreign, &[]),
    ] {
        let (known, bucket) = (Some(key).filter(|key| *key != "nobody"), request.split('/').nth(1));
        let wanted = json!({ "code": code, "listener": "s3", "access_key": known, "bucket": bucket });
        expect_refusal(&appliance, wanted, || drop(api(&site, key).attempt(request, headers, body)));
    }
    for way in ["http", "rdma"] {
        expect_refusal(&appliance, json!({ "code": "wrong-secret", "access_key": "reader" }), || {
            assert!(Bucket::open(&bucket_url(&site, way), &memory, &Options::new("reader", WRONG)).is_err());
        });
    }
    for (code, first) in [("https-off", 22), ("malformed", 0)] {
        expect_refusal(&appliance, json!({ "code": code, "listener": "s3" }), || {
            let mut stream = api(&site, "reader").dial();
            stream.write_all(&[first, 3, 1, 0, 5, 1, 0, 0, 1, 9]).unwrap();
            _ = stream.read(&mut [0; 64]);
        });
    }

    let before = list(&appliance, "disconnects");
    api(&site, "reader").call("GET /models/absent", &none).expect(404, "NoSuchKey");
    let expired = none.clone().with("-token", "rc:1:2:0:4");
    api(&site, "writer").call("PUT /models/a", &expired).expect(404, "NoSuchRdmaSession");
    api(&site, SECRET).call("GET /models/a", &none).expect(403, "InvalidAccessKeyId");
    wait_for("the refusal", || Some(list(&appliance, "disconnects")).filter(|all| *all != before));
    let told = format!("{:?}{}", list(&appliance, "disconnects"), site.log());
    assert!(!told.contains("NoSuchKey") && !told.contains("NoSuchRdma") && !told.contains(SECRET), "{told}");

    let found = expect_refusal(&appliance, json!({ "listener": "s3", "bucket": null }), || {
        let mut stream = api(&site, "reader").dial();
        let target = "/models%3FAWSAccessKeyId%3Dreader%26Signature%3Dencoded-twice";
        write!(stream, "GET {target} HTTP/1.1\r\nHost: {}\r\n\r\n", site.ip).unwrap();
        _ = stream.read(&mut [0; 64]);
    });
    assert!(!format!("{found}{}", site.log()).contains("encoded-twice"));
}

#[test]
fn by_https() {
    let site = s3_site(&["tls_cert_file = 'cert.pem'\ntls_key_file = 'key.pem'\n"]);
    let make = || rcgen::generate_simple_self_signed([site.ip.to_string()]).unwrap();
    let own = make();
    fs::write(site.path("cert.pem"), own.cert.pem()).unwrap();
    fs::write(site.path("key.pem"), own.signing_key.serialize_pem()).unwrap();
    fs::write(site.path("other.pem"), make().cert.pem()).unwrap();
    let (appliance, memory) = (serve(&site), Memory::new(4096).unwrap());
    for (code, way, trusted, secret) in [
        ("plain-http", "http", "cert.pem", SECRET),
        ("certificate-rejected", "https", "other.pem", SECRET),
        ("wrong-secret", "https", "cert.pem", WRONG),
    ] {
        let options = Options::new("reader", secret).ca_bundle(site.path(trusted));
        let attempt = || assert!(Bucket::open(&bucket_url(&site, way), &memory, &options).is_err());
        expect_refusal(&appliance, json!({ "code": code, "listener": "s3" }), attempt);
    }
}

#[test]
fn by_arrow() {
    let site = s3_site(&[DIRECT_LISTENER, SMALL]);
    let appliance = serve(&site);
    for (code, key, secret) in [("no-such-access-key", "nobody", SECRET), ("wrong-secret", "reader", WRONG)] {
        let wanted =
            json!({ "code": code, "listener": "direct", "access_key": (key != "nobody").then_some(key) });
        expect_refusal(&appliance, wanted, || arrow(&site, key, secret, "models/a"));
    }
    // These come once it has connected, so its connection's end is listed too.
    for (code, bucket) in [("access-denied", "small"), ("no-such-bucket", "modles")] {
        arrow(&site, "reader", SECRET, &format!("{bucket}/a"));
        let is_it = |event: &Value| event["code"] == code && event["bucket"] == bucket;
        let found = wait_for(code, || list(&appliance, "events").into_iter().find(is_it));
        assert_eq!((&found["access_key"], &found["count"]), (&json!("reader"), &json!(1)));
    }
}

#[test]
fn by_the_admin_api() {
    let site = site(&[]);
    let appliance = serve(&site);
    let monitor = fs::read_to_string(site.path("state/monitor.token")).unwrap();
    for (code, token) in
        [("no-token", None), ("wrong-token", Some(WRONG)), ("read-only-token", Some(monitor.trim()))]
    {
        expect_refusal(&appliance, json!({ "code": code }), || {
            drop(site.request("POST", "/api/v1/reload", token))
        });
    }
    let by_proxy = format!(
        "GET /metrics HTTP/1.0\r\nHost: example.com\r\nAuthorization: Bearer {}\r\n\r\n",
        monitor.trim()
    );
    for (code, request) in [
        ("foreign-origin", by_proxy.as_str()),
        ("foreign-origin", "GET /healthz HTTP/1.1\r\nHost: example.com\r\n\r\n"),
        ("https-off", "\x16\x03\x01\r\n\r\n"),
        ("malformed", "\x01\x03\x01\r\n\r\n"),
        ("wrong-protocol", "GET / HTTP/1.1\r\nAuthorization: AWS4-HMAC-SHA256 Credential=a\r\n\r\n"),
        ("wrong-protocol", "GET /models/a?X-Amz-Expires=9&X-Amz-Signature=00 HTTP/1.1\r\n\r\n"),
    ] {
        expect_refusal(&appliance, json!({ "code": code }), || {
            let mut stream = TcpStream::connect(site.address(9420)).unwrap();
            stream.write_all(request.as_bytes()).unwrap();
            _ = stream.read_to_end(&mut Vec::new());
        });
    }
    assert_eq!(site.request("GET", "/api/v1/disconnects", None), Some((200, json!([]))), "they need a token");
}
