//! Nobody gets in who could not before, and no key is shown.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use rocewell_auth::Key;
use serde_json::{Value, json};
use support::{refusal, temporary_directory};

use crate::*;

const TLS_KEY: &str = "NVMeTLSkey-1:01:JPju6zISdj6DOMW9jYPaCWBKq7AzSpI1vX7KJdqttBqJyTpk:";

fn new_key() -> String {
    json!(Key::random()).as_str().unwrap().to_owned()
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[track_caller]
fn assert_holds(path: &Option<PathBuf>, key: &str) {
    let path = path.as_ref().unwrap();
    assert_eq!(fs::read_to_string(path).unwrap(), format!("{key}\n"));
    assert_eq!((mode(path), mode(path.parent().unwrap())), (0o600, 0o700));
}

#[track_caller]
fn assert_hidden(key: &str, text: &str) {
    assert!(!text.contains(&key[20..36]), "{text}");
}

fn keyed_nvmet(dhchap: Value) -> Value {
    let mut saved = saved_nvmet();
    saved["hosts"][0]["dhchap"] = dhchap;
    saved
}

fn add_host(nqn: &str, host: &str, field: &str, key: &str) -> (&'static str, Value) {
    ("nvmf_subsystem_add_host", json!({ "nqn": nqn, "host": host, field: key }))
}

#[test]
fn nvmets_keys_go_into_private_files_and_nowhere_else() {
    let (own, theirs) = (new_key(), new_key());
    let saved = keyed_nvmet(json!({ "key": own, "ctrl_key": theirs }));
    let imported = import(&saved);
    imported.is_complete();
    assert_holds(&imported.config.hosts[0].secret_file, &own);
    assert_holds(&imported.config.hosts[0].controller_secret_file, &theirs);
    assert_eq!(mode(&imported.directory.path().join("new.toml")), 0o600);
    for key in [&own, &theirs] {
        assert_hidden(key, &(imported.text.clone() + &imported.report));
    }
    let printed = attempt(&imported.directory, "--block-size 512");
    assert!(printed.stdout.is_empty() && refusal(printed).contains("--output"));
}

#[test]
fn a_host_whose_key_is_damaged_is_not_admitted_and_no_error_quotes_the_key() {
    let key = new_key();
    let imported = import(&keyed_nvmet(json!({ "key": &key[..key.len() - 5] })));
    assert_eq!((imported.hosts(0), imported.config.hosts.len()), (json!([]), 0));
    imported.says(&["left out", "host app1", "not valid", "not admitted"]);
    assert_hidden(&key, &imported.text);

    let whole = keyed_nvmet(json!({ "key": key })).to_string();
    let cut = whole[..whole.find(&key).unwrap() + 50].to_owned();
    for saved in [keyed_nvmet(json!(key)).to_string(), keyed_nvmet(json!({ "key": [key] })).to_string(), cut]
    {
        assert_hidden(&key, &refusal(attempt(&holding(saved), "--block-size 512 --output new.toml")));
    }
}

#[test]
fn a_file_that_is_silent_about_keys_gets_a_warning() {
    let mut saved = saved_nvmet();
    saved["hosts"] = json!([{ "nqn": "app1" }]);
    push(&mut saved["subsystems"][0]["allowed_hosts"], json!("unsaved"));
    let imported = import(&saved);
    assert_eq!(imported.hosts(0), json!(["app1"]));
    imported.says(&["warning", "admitted by name alone", "/sys/kernel/config/nvmet"]);
    imported.says(&["left out", "host unsaved"]);
}

#[test]
fn a_controller_key_that_cannot_be_used_is_listed() {
    let key = new_key();
    for own in ["", &key] {
        let imported = import(&keyed_nvmet(json!({ "key": own, "ctrl_key": key })));
        assert!(imported.config.hosts.iter().all(|host| host.controller_secret_file.is_none()));
        assert_eq!(imported.config.hosts.len(), usize::from(!own.is_empty()));
        imported.says(&["left out", "controller key"]);
    }
}

#[test]
fn only_a_subsystem_that_admitted_any_host_does() {
    let mut saved = keyed_nvmet(json!({ "key": new_key() }));
    push(&mut saved["subsystems"], json!({ "nqn": "open", "attr": { "allow_any_host": 1 } }));
    push(&mut saved["subsystems"], json!({ "nqn": "shut" }));
    let imported = import(&saved);
    assert_eq!([0, 1, 2].map(|export| imported.hosts(export)), [json!(["app1"]), json!("any"), json!([])]);
    imported.says(&["warning", "host app1", "must now also give its DH-HMAC-CHAP key to reach open"]);
}

#[test]
fn spdks_keys_are_copied_and_one_never_opens_what_another_did() {
    let (directory, first, second) = (temporary_directory(), new_key(), new_key());
    let mut calls = vec![("nvmf_create_subsystem", json!({ "nqn": OTHER_NQN }))];
    for (name, content) in
        [("first", Some(&*first)), ("second", Some(&second)), ("tls", Some(TLS_KEY)), ("gone", None)]
    {
        let path = directory.path().join(name);
        content.inspect(|content| fs::write(&path, format!("\u{feff}{content}\r\n")).unwrap());
        calls.push(("keyring_file_add_key", json!({ "name": name, "path": path })));
    }
    calls.extend([
        add_host(NQN, "app2", "dhchap_key", "first"),
        add_host(OTHER_NQN, "app2", "dhchap_key", "second"),
        add_host(NQN, "app3", "psk", "tls"),
        add_host(NQN, "app4", "dhchap_key", "gone"),
        add_host(NQN, "app5", "dhchap_key", ":in-the-kernel"),
        add_host(NQN, "app6", "psk", TLS_KEY),
        add_host(NQN, "app7", "certificate", "c"),
    ]);
    let imported = import(&saved_spdk(&calls));
    assert_eq!([imported.hosts(0), imported.hosts(1)], [json!(["app1", "app2", "app3"]), json!([])]);
    assert_holds(&imported.config.hosts[0].secret_file, &first);
    assert_holds(&imported.config.hosts[1].tls_key_file, TLS_KEY);
    imported.says(&["left out", "host app2", OTHER_NQN, "another key"]);
    imported.says(&["warning", "host app3", "must now also use TLS"]);
    imported.says(&["left out", "host app4", "gone"]);
    ["host app5", "host app6", "host app7"].iter().for_each(|host| imported.says(&["left out", host]));
    assert_hidden(TLS_KEY, &imported.text);
}

#[test]
fn a_tls_key_for_one_subsystem_opens_no_other_that_required_one() {
    let (directory, last) = (temporary_directory(), "nqn.2020-01.com.example:last");
    let path = directory.path().join("tls");
    fs::write(&path, TLS_KEY).unwrap();
    // The key is found both before and after the subsystem that lacks it.
    for (keyed, admits_any) in [(NQN, false), (last, false), (NQN, true)] {
        let imported = import(&saved_spdk(&[
            ("keyring_file_add_key", json!({ "name": "tls", "path": path })),
            ("nvmf_create_subsystem", json!({ "nqn": OTHER_NQN, "allow_any_host": admits_any })),
            ("nvmf_create_subsystem", json!({ "nqn": last })),
            spdk::add_listener(OTHER_NQN, "4421", true),
            add_host(keyed, "app2", "psk", "tls"),
            ("nvmf_subsystem_add_host", json!({ "nqn": OTHER_NQN, "host": "app2" })),
            add_host(OTHER_NQN, "app3", "psk", "tls"),
        ]));
        assert_eq!(imported.hosts(1), json!(["app3"]));
        imported.says(&["left out", "host app2", OTHER_NQN, "no TLS key", "not admitted"]);
        assert_eq!(imported.report.contains("allow_any_host"), admits_any);
    }
}

#[test]
fn a_namespace_that_some_hosts_could_not_see_is_shown_to_none() {
    let shown = |host| ("nvmf_ns_add_host", json!({ "nqn": NQN, "nsid": 3, "host": host }));
    let second = ("nvmf_subsystem_add_host", json!({ "nqn": NQN, "host": "app2" }));
    let masked = |calls: &[(&str, Value)], admits_any: bool| {
        let text =
            saved_spdk(calls).to_string().replace("\"no_auto_visible\":false", "\"no_auto_visible\":true");
        let text = text.replace("\"allow_any_host\":false", &format!("\"allow_any_host\":{admits_any}"));
        import_from(holding(text), "")
    };
    assert_eq!(masked(&[second.clone(), shown("app1"), shown("app2")], false).nsids(0), [3]);
    for imported in [masked(&[second, shown("app1")], false), masked(&[shown("app1")], true)] {
        assert!(imported.nsids(0).is_empty());
        imported.says(&["left out", "namespace 3 ", "only some"]);
    }
}

#[test]
fn keys_are_never_written_into_a_directory_that_exists() {
    let directory = holding(keyed_nvmet(json!({ "key": new_key() })).to_string());
    let kept = directory.path().join("new-keys/app1.key");
    fs::create_dir(kept.parent().unwrap()).unwrap();
    fs::write(&kept, "mine").unwrap();
    assert!(
        refusal(attempt(&directory, "--block-size 512 --output new.toml")).contains("new-keys: it exists")
    );
    assert_eq!(fs::read_to_string(kept).unwrap(), "mine");
    assert!(!directory.path().join("new.toml").exists());
}
