//! `rocewell support-bundle`, unpacked by the system's tar.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;

use support::commands::{answer, run};
use support::s3::*;

use crate::{OTHER_TLS_KEY, TLS_KEY, new_key};

const PARTS: &str = "tls_cert_file = 'cert.pem'\ntls_key_file = 'key.pem'\n\
    [[host]]\nnqn = 'filed'\nsecret_file = 'key'\ncontroller_secret_file = 'controller'\ntls_key_file = 'psk'\n";
const ODD_SECRET: &str = r#"a"secret\with"quotes-in-it"#;

/// Its files by name. The site's log stands in for the journal.
fn bundle(site: &Site, name: &str) -> BTreeMap<String, String> {
    shell(
        site,
        "mkdir -p bin && printf '#!/bin/sh\\nexec /bin/cat log\\n' >bin/journalctl && chmod +x bin/journalctl",
    );
    let mut command = site.command("support-bundle");
    command.args(["--output", name]).env("PATH", site.path("bin")).current_dir(site.path(""));
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(refusal(command.output().unwrap()).contains("File exists"));
    assert_eq!(site.path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    shell(site, &format!("rm -rf rocewell-support && tar -xzf {name}"));
    let files = fs::read_dir(site.path("rocewell-support")).unwrap().map(Result::unwrap);
    files
        .map(|file| (file.file_name().into_string().unwrap(), fs::read_to_string(file.path()).unwrap()))
        .collect()
}

#[test]
fn it_has_what_a_report_needs_and_no_secret_even_when_the_appliance_is_down() {
    let site = s3_site(&[PARTS, SCRATCH, "[[access_key]]\nid = 'odd'\nsecret_file = 'odd'\n"]);
    let certified = rcgen::generate_simple_self_signed([site.ip.to_string()]).unwrap();
    let pem = certified.signing_key.serialize_pem();
    for (file, text) in
        [("cert.pem", &*certified.cert.pem()), ("key.pem", &pem), ("psk", TLS_KEY), ("odd", ODD_SECRET)]
    {
        fs::write(site.path(file), text).unwrap();
    }
    fs::write(site.path("given-psk"), OTHER_TLS_KEY).unwrap();
    let mut secrets = Vec::from(["key", "controller", "given"].map(|file| new_key(&site, file)));
    let appliance = serve(&site);
    let [given, given_psk] = ["given", "given-psk"].map(|file| site.path(file).display().to_string());
    run(&site, &format!("host create made --secret-file {given} --tls-key-file {given_psk}"));
    secrets.push(
        answer(&site, "access-key create made --buckets models=read")["secret"].as_str().unwrap().into(),
    );
    secrets
        .extend([TLS_KEY, OTHER_TLS_KEY, SECRET, ODD_SECRET, pem.lines().nth(1).unwrap()].map(str::to_owned));
    secrets.extend(
        ["admin", "monitor"]
            .map(|whose| fs::read_to_string(site.path(&format!("state/{whose}.token"))).unwrap()),
    );
    // Of a host's key, the bytes alone are the secret.
    let secrets =
        Vec::from_iter(secrets.iter().map(|it| it.trim().split(':').max_by_key(|part| part.len()).unwrap()));

    // Each is also pasted where none belongs: in a label, a host's name and a comment.
    for (index, secret) in secrets.iter().enumerate() {
        done(
            &site,
            "POST volumes",
            json!({ "name": format!("v{index}"), "backend": "null", "size": 4096, "labels": { "note": secret } }),
        );
        if *secret != ODD_SECRET {
            assert!(
                Host { nqn: secret.to_string(), ..Host::new(&site, Transport::Tcp) }
                    .try_connect("absent")
                    .is_err()
            );
        }
    }
    rewrite(&site, |text| text + "# The old secret was in-a-comment-only\n");
    let expect_no_secret = |files: &BTreeMap<String, String>| {
        for (name, text) in files {
            let leak = secrets
                .iter()
                .chain(&[
                    "quotes-in-it",
                    "in-a-comment-only",
                    "in-a-wrong-key",
                    "in-place-of-a-file",
                    "in-a-query",
                ])
                .find(|it| text.contains(**it));
            assert_eq!(leak, None, "{name}:\n{text}");
        }
    };

    let files = bundle(&site, "up.tar.gz");
    expect_no_secret(&files);
    for (name, has) in [
        ("status.json", "\"note\": \"(secret)\""),
        ("config.toml", "nqn = \"made\""),
        ("config-file.toml", "nqn = \"filed\""),
        ("check.txt", "in use by a running appliance"),
        ("stats.json", "\"cores\""),
        ("events.json", "no-such-export"),
        ("audit.json", "POST /api/v1/volumes"),
        ("log.txt", "host refused: no such export"),
    ] {
        assert!(files[name].contains(has), "{name}:\n{}", files[name]);
        assert!(!name.ends_with(".json") || serde_json::from_str::<Value>(&files[name]).is_ok(), "{name}");
    }
    assert!(!files["summary.txt"].contains("It lacks"));

    appliance.stop();
    let files = bundle(&site, "down.tar.gz");
    expect_no_secret(&files);
    assert_eq!(Vec::from_iter(files.keys()), ["check.txt", "config-file.toml", "log.txt", "summary.txt"]);
    assert!(files["summary.txt"].contains("It lacks status.json: cannot reach"), "{files:?}");

    let mut name = "odd";
    for (index, pasted) in
        ["in-place-of-a-file.1", "/in-place-of-a-file", "a/in-place-of-a-file"].into_iter().enumerate()
    {
        let old = std::mem::replace(&mut name, pasted);
        rewrite(&site, |text| text.replace(&format!("_file = '{old}'"), &format!("_file = '{pasted}'")));
        let mut files = bundle(&site, &format!("pasted-{index}.tar.gz"));
        assert!(
            files["config-file.toml"].contains("_file = \"(secret)\"") && files.remove("log.txt").is_some()
        );
        expect_no_secret(&files);
    }
    let collector = "[telemetry]\notlp_endpoint = 'http://127.0.0.1:9/?key=in-a-query'\n";
    rewrite(&site, |text| text + collector);
    let mut files = bundle(&site, "query.tar.gz");
    assert!(files["check.txt"].contains("may have no query") && files.remove("log.txt").is_some());
    expect_no_secret(&files);
    rewrite(&site, |text| text.replace(collector, "") + "secret = 'in-a-wrong-key'\n");
    let mut files = bundle(&site, "invalid.tar.gz");
    assert!(files["check.txt"].contains("unknown field `secret`") && files.remove("log.txt").is_some());
    expect_no_secret(&files);
}

#[test]
fn it_says_so_when_the_journal_has_no_log() {
    let site = site(&[]);
    fs::write(site.path("log"), "").unwrap();
    let files = bundle(&site, "empty.tar.gz");
    assert!(!files.contains_key("log.txt"));
    assert!(files["summary.txt"].contains("It lacks log.txt: the journal has nothing"), "{files:?}");
    let mut command = site.command("support-bundle");
    let output = command.env("PATH", site.path("bin")).current_dir(site.path("")).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("attach its standard error"), "{output:?}");
}
