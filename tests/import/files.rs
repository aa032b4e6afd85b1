//! The input as users save it, and the output.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;
use support::refusal;

use crate::*;

#[test]
fn a_file_saved_or_typed_another_way_gives_the_same_config() {
    for clean in [NVMET, SPDK] {
        let expected = import_from(holding(clean), "--block-size 512").text;
        for variant in [
            format!("\u{feff}{}\r\n\r\n", clean.replace('\n', "\r\n")),
            clean.replace("\"4420\"", "4420").replace("\"nsid\": 3", "\"nsid\": \"3\""),
            clean.replace(UUID, &UUID.to_uppercase()).replace("\"tcp\"", "\" TCP \""),
        ] {
            assert_eq!(import_from(holding(variant), "--block-size 512").text, expected);
        }
    }
}

#[test]
fn what_is_not_a_saved_configuration_is_refused_with_its_cause() {
    let utf16 = Vec::from_iter(NVMET.encode_utf16().flat_map(u16::to_le_bytes));
    for (saved, cause) in [
        (utf16, "not UTF-8"),
        (Vec::new(), "not JSON"),
        (NVMET[..200].into(), "at line 9"),
        (b"[]".into(), "nvmetcli save"),
        (br#"{"subsystems": [], "ports": []}"#.into(), "no NVMe subsystem"),
        (NVMET.replace(UUID, "6f1d").into(), "subsystems[0].namespaces[0].device.uuid should be 32 hex"),
        (NVMET.replace("\"nsid\"", "\"id\"").into(), "subsystems[0].namespaces[0].nsid is missing"),
        (
            NVMET.replace("host\": \"0\"", "host\": \"maybe\"").into(),
            "allow_any_host should be true or false",
        ),
        (
            NVMET.replace("192.0.2.1", "127.0.0.1").replace("4420", "9420").into(),
            "overlaps the admin address",
        ),
        (SPDK.replacen(NQN, OTHER_NQN, 1).into(), "has not been created"),
    ] {
        let directory = holding(saved);
        let said = refusal(attempt(&directory, "--block-size 512 --output new.toml"));
        assert!(said.starts_with("saved: ") && said.contains(cause), "{said}");
        assert!(!directory.path().join("new.toml").exists());
    }
}

#[test]
fn nothing_is_overwritten() {
    let directory = holding(SPDK);
    symlink("absent", directory.path().join("link")).unwrap();
    for output in ["saved", "link"] {
        assert!(refusal(attempt(&directory, &format!("--output {output}"))).contains("overwrites nothing"));
    }
    assert_eq!(fs::read_to_string(directory.path().join("saved")).unwrap(), SPDK);
    assert!(!directory.path().join("absent").exists());
}

#[test]
fn without_output_the_config_is_printed_apart_from_the_report() {
    let imported = import_from(holding(SPDK), "");
    let printed = attempt(&imported.directory, "");
    assert_eq!(String::from_utf8(printed.stdout).unwrap(), imported.text);
    let report = format!("disk      namespace 3 of {NQN}: {DISK}, in blocks of 512\n");
    assert_eq!(String::from_utf8(printed.stderr).unwrap(), report);
}

#[test]
fn names_stay_text() {
    let (mut saved, path) = (saved_nvmet(), "/srv/a \"b\" 'c'\\\n[[export]]\u{1b}é");
    let long = format!("a:{}", "x".repeat(200));
    let nqns = ["a:../../x", "b:../../x", "c:\"'\\#", "d:日本", &long];
    saved["subsystems"][0]["namespaces"][0]["device"]["path"] = path.into();
    for nqn in nqns.into_iter().chain(["e\n[[export]]\nname = 'e'\u{1b}[2J"]) {
        push(&mut saved["subsystems"], json!({ "nqn": nqn }));
    }
    let imported = import(&saved);
    assert_eq!(imported.config.volumes[0].path.as_deref(), Some(path.as_ref()));
    let exports = &imported.config.exports;
    assert!(
        exports.len() == 6
            && nqns.iter().all(|nqn| exports.iter().any(|export| export.nqn().as_str() == *nqn))
    );
    imported.says(&["left out", "e\\n[[export]]"]);
    assert!(!imported.report.contains('\u{1b}'));
}
