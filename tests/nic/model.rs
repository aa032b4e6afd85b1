//! The model itself: it must be able to fail a target, and to report a run truly.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use support::model_nic::{ModelNic, VERBS_LISTENER, libraries};
use support::nvme::*;

pub fn each_broken_rule_gets_the_hardwares_error_and_is_counted(nic: &ModelNic) {
    static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| {
        let program = libraries().join("self-test");
        let mut compiler = Command::new("cc");
        compiler
            .args(["-Wall", "-Wextra", "-Werror", "verbs_rules.c", "host_rules.c", "fixture.c", "-o"])
            .arg(&program);
        compiler
            .arg(libraries().join("libibverbs.so.1"))
            .current_dir(repository().join("tests/model-nic/self-test"));
        assert!(compiler.status().unwrap().success());
        program
    });
    let output = nic.install(Command::new(&*PROGRAM)).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_verified_run_catches_a_volume_that_stores_nothing() {
    let (nic, site) =
        (ModelNic::new("connectx"), Site::new(&[VERBS_LISTENER, &SCRATCH.replace("'ram'", "'null'")]));
    let _appliance = nic.serve(&site);
    nic.connect("scratch", "depth=4");
    let result = nic.request("run verify=1 writes=50 ios=200 span=65536");
    assert!(result["verified"] != 0 && result["mismatches"] == result["verified"], "{result}");
}

#[test]
fn timed_runs_repeat_across_a_pause_and_count_what_the_target_did() {
    let (nic, site) = (ModelNic::new("connectx"), Site::new(&[&two_cores(), VERBS_LISTENER, SCRATCH]));
    let appliance = nic.serve(&site);
    let dataplane = appliance.pid("dataplane");
    nic.connect("scratch", "queues=2");
    let mut ios = 0;
    for keys in ["seconds=0.1", "ios=1000"] {
        let result = nic.request(&format!("run {keys}"));
        let number = |value: &Value| value.as_f64().unwrap();
        assert!(
            result["failed"] == 0 && number(&result["target_iops"]) > number(&result["iops"]),
            "{result}"
        );
        let by_core = result["cores"].as_array().unwrap().iter().map(|core| core["ios"].as_u64().unwrap());
        assert_eq!((by_core.len(), by_core.clone().sum::<u64>().into()), (2, result["ios"].clone()));
        ios += by_core.sum::<u64>();
        signal(dataplane, Signal::STOP);
        signal(dataplane, Signal::CONT);
    }
    wait_for("the target's own count", || {
        (counter(&appliance, "volumes", "scratch", "reads") == ios).then_some(())
    });
    nic.report();
}

#[test]
fn a_bad_request_is_refused_with_its_cause() {
    let (nic, site) = (ModelNic::new("connectx"), Site::new(&[VERBS_LISTENER, SCRATCH]));
    let _appliance = nic.serve(&site);
    nic.connect("scratch", "depth=4");
    for (request, cause) in [
        ("fly", "verb"),
        ("run second=1", "key"),
        ("run writes=101", "range"),
        ("run size=1000", "blocks"),
        ("run depth=5", "depth"),
        ("run verify=1 span=4096", "span"),
        ("run host=1", "not connected"),
        ("wait", "no load"),
        ("connect host=1 nqn=nqn.2026-12.io.rocewell:absent", "refused"),
    ] {
        let error = nic.try_request(request).unwrap_err();
        assert!(error.contains(cause), "{request}: {error}");
    }
    nic.verify("writes=50 ios=100 span=65536");
}
