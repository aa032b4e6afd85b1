//! Setting hosts' TLS keys and listeners' certificates. The protocols are tested elsewhere.

use std::fs;

use support::commands::{answer, run, shows};
use support::operator::*;

use crate::kinds::*;

const TLS_KEY: &str = "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:";
const OTHER_TLS_KEY: &str = "NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";

fn connects_in_the_clear(site: &Site) -> bool {
    Host::new(site, Transport::Tcp).try_connect(&nqn("scratch")).is_ok()
}

#[track_caller]
fn expect_no_key(site: &Site, answers: &[Value]) {
    let read = ["hosts", "status", "audit"].map(|route| get(site, route));
    let text = format!("{read:?}{answers:?}{}{}", run(site, "config show"), site.log());
    let text = text.to_lowercase();
    assert!([TLS_KEY, OTHER_TLS_KEY].iter().all(|key| !text.contains(&key[16..28].to_lowercase())), "{text}");
}

#[test]
fn the_api_keeps_a_hosts_key_until_it_is_removed_and_never_tells_it() {
    let site = site(&[SCRATCH]);
    let appliance = serve(&site);
    let route = format!("hosts/{HOST_NQN}");
    let ask = |method: &str, body| send(&site, &format!("{method} {route}"), body).1;
    let made = ask("PUT", json!({ "tls_key": TLS_KEY, "tls_key_derivation": "compat" }));
    assert_eq!(json!([made["tls_required"], made["tls_key_derivation"]]), json!([true, "compat"]));
    assert_eq!([ask("PUT", json!({})), ask("PUT", made.clone())], [made.clone(), made.clone()]);
    appliance.crash("control");
    assert!(!connects_in_the_clear(&site));
    let cause = "it has a TLS key, and connected in the clear";
    support::wait_for("the cause", || site.log().contains(&format!("host refused: {cause}")).then_some(()));
    assert!(include_str!("../../docs/reference/nvme-tls.md").contains(cause));

    let changed = ask("PATCH", json!({ "tls_key": OTHER_TLS_KEY }));
    assert_eq!(get(&site, "audit?limit=1")[0]["changes"][0]["new"], json!({ "tls_key": "(secret)" }));
    let mistakes = [
        json!({ "tls_key": &TLS_KEY[..40] }),
        json!({ "tls_key": TLS_KEY.replace("9LrZ", "9LrY") }),
        json!({ "secret": TLS_KEY }),
        json!({ "tls_key_file": TLS_KEY }),
        json!({ "tlskey": TLS_KEY }),
        json!({ "nqn": TLS_KEY }),
        json!({ "tls_key": null }),
    ];
    let refusals = mistakes.map(|body| ask("PATCH", body));
    assert!(refusals.iter().all(|refusal| refusal["code"] == "invalid"), "{refusals:?}");
    expect_no_key(&site, &[&refusals[..], &[made.clone(), changed]].concat());

    assert_eq!(answer(&site, &format!("host set {HOST_NQN} --no-tls-key"))["tls_required"], false);
    assert!(connects_in_the_clear(&site));
    done(&site, &format!("DELETE {route}"), NONE);
    refused(&site, &format!("PUT {route}"), made, (400, "tls_key", "no answer has the keys"));
}

#[test]
fn the_file_takes_a_key_over_and_a_reload_reads_it_again() {
    let site = site(&[SCRATCH]);
    let _appliance = serve(&site);
    fs::write(site.path("psk"), format!("\u{feff} {TLS_KEY}\r\n\r\n")).unwrap();
    let line = format!("host create {HOST_NQN} --tls-key-file {}", site.path("psk").display());
    shows(&site, &line, &format!("{HOST_NQN} api none true"));
    let text = run(&site, "config show");
    let config: toml::Table = text.parse().unwrap();
    let path = config["host"][0]["tls_key_file"].as_str().unwrap();
    assert_eq!(fs::read_to_string(path).unwrap(), format!("{TLS_KEY}\n"));

    fs::write(site.path("rocewell.toml"), text.replace(path, "psk")).unwrap();
    done(&site, "POST reload", NONE);
    assert!(get(&site, "hosts")[0]["owner"] == "file" && !connects_in_the_clear(&site));
    fs::write(site.path("psk"), OTHER_TLS_KEY).unwrap();
    done(&site, "POST reload", NONE);
    assert_eq!(get(&site, "audit?limit=1")[0]["changes"][0]["new"], json!({ "tls_key": "(secret)" }));

    fs::write(site.path("psk"), KEY).unwrap();
    refused(&site, "POST reload", NONE, (400, "", "nvme gen-tls-key"));
    fs::write(site.path("rocewell.toml"), text.replace(path, TLS_KEY)).unwrap();
    refused(&site, "POST reload", NONE, (400, "", "not the key"));
    expect_no_key(&site, &[]);
}

#[test]
fn a_listener_takes_only_its_own_kind_of_tls_and_only_files_that_work() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let address = site.address(4421);
    let line = format!("listener create t --protocol nvme-tcp --address {address} --tls required");
    shows(&site, &line, &format!("t api nvme-tcp {address} required "));
    refused(
        &site,
        "PATCH listeners/t",
        json!({ "protocol": "nvme-rdma" }),
        (400, "tls", "RDMA is not encrypted"),
    );

    let [issued, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed([site.ip.to_string()]).unwrap());
    let (key_text, elsewhere) = (issued.signing_key.serialize_pem(), temporary_directory());
    let [chain, key, other_key] = ["cert.pem", "data/key.pem", "other.pem"].map(|name| site.path(name));
    let outside = elsewhere.path().join("key.pem");
    fs::write(&chain, issued.cert.pem()).unwrap();
    fs::write(&other_key, other.signing_key.serialize_pem()).unwrap();
    [&key, &outside].iter().for_each(|path| fs::write(path, &key_text).unwrap());
    let s3 =
        json!({ "protocol": "s3", "address": site.address(9000), "rdma": false, "tls_cert_file": chain });
    for (key, field, cause) in [
        (NONE, "tls_cert_file", "both"),
        (json!(other_key), "tls_cert_file", "does not match"),
        (json!(site.path("absent.pem")), "tls_key_file", "cannot read"),
        (json!(outside), "tls_key_file", "config file's directory"),
        (json!(site.path("data/../data/key.pem")), "tls_key_file", "absolute path"),
        (json!(key_text), "tls_key_file", "absolute path"),
    ] {
        refused(&site, "PUT listeners/s", merged(&s3, json!({ "tls_key_file": key })), (400, field, cause));
    }
    assert!(!get(&site, "audit").to_string().contains(key_text.lines().nth(1).unwrap()));

    let made = done(&site, "PUT listeners/s", merged(&s3, json!({ "tls_key_file": key })));
    assert_eq!(done(&site, "PUT listeners/s", made.clone()), made);
    let volume = json!({ "name": "a", "backend": "file", "path": key, "block_size": 64 });
    refused(&site, "POST volumes", volume, (400, "path", "appliance's own"));
}

#[test]
fn a_key_in_the_wrong_place_is_never_quoted() {
    let site = site(&[SCRATCH]);
    let _appliance = serve(&site);
    let mut answers = Vec::new();
    for (route, body) in [
        ("hosts/a", json!({ "tls_key_derivation": TLS_KEY })),
        ("hosts/a", json!({ "labels": TLS_KEY })),
        ("hosts/a", json!({ TLS_KEY: true })),
        ("listeners/a", json!({ "protocol": "nvme-tcp", "tls": TLS_KEY })),
        ("listeners/a", json!({ "protocol": "nvme-tcp", "address": TLS_KEY })),
        ("volumes/a", json!({ "size": TLS_KEY })),
    ] {
        answers.push(send(&site, &format!("PUT {route}"), body).1);
    }
    assert!(answers.iter().all(|answer| answer["code"] == "invalid"), "{answers:?}");
    for (flag, key) in
        [("--tls-key-file", TLS_KEY), ("--secret-file", KEY), ("--controller-secret-file", KEY)]
    {
        let managed = site.admin(&["host", "create", "a", "--json", flag, key]);
        for output in [managed, support::rocewell().args(["bench", flag, key]).output().unwrap()] {
            let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
            assert!(
                said.contains(flag) && said.contains("not the key") && !said.contains(&key[16..28]),
                "{said}"
            );
            assert_eq!(output.status.code(), Some(2));
        }
    }
    let pem = rcgen::KeyPair::generate().unwrap().serialize_pem();
    let said =
        String::from_utf8(site.admin(&["listener", "create", "a", "--tls-key-file", &pem]).stderr).unwrap();
    assert!(said.contains("not the key") && !said.contains(pem.lines().nth(1).unwrap()), "{said}");

    let config = fs::read_to_string(site.path("rocewell.toml")).unwrap();
    let host = format!("[[host]]\nnqn = 'a'\ntls_key_derivation = '{TLS_KEY}'\n");
    fs::write(site.path("rocewell.toml"), format!("{config}\n{host}")).unwrap();
    refused(&site, "POST reload", NONE, (400, "", "\"(secret)\" is unknown"));
    expect_no_key(&site, &answers);
}
