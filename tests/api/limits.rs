//! Setting and removing a volume's rate limits. That they hold is tested elsewhere.

use support::commands::{answer, attempt, run, shows};
use support::operator::*;

use crate::kinds::*;

fn limits(site: &Site, volume: &str) -> Value {
    let volume = get(site, &format!("volumes/{volume}"));
    json!([volume["max_iops"], volume["max_bandwidth"]])
}

#[test]
fn the_api_sets_and_removes_them_under_a_connected_host() {
    let site = site(&[]);
    let appliance = serve(&site);
    let uuid = create_volume(&site, "a", "file")["uuid"].take();
    create_export(&site, &["a"]);
    let mut controller = Host::new(&site, Transport::Tcp).connect("e");
    let mut queue = controller.io_queue();
    queue.write(1, 0, &pattern(1, BLOCK)).ok();

    done(&site, "PATCH volumes/a", json!({ "max_iops": 5000, "max_bandwidth": "20MiB" }));
    assert_eq!(get(&site, "audit?limit=1")[0]["changes"][0]["new"]["max_iops"], 5000);
    assert!(run(&site, "config show").contains("max_bandwidth = \"20MiB\"\nmax_iops = 5000\n"));
    appliance.crash("control");
    assert_eq!(limits(&site, "a"), json!([5000, 20 * MIB]));
    done(&site, "PUT volumes/a", merged(&get(&site, "volumes/a"), json!({ "max_iops": 100 })));
    assert_eq!(limits(&site, "a"), json!([100, 20 * MIB]));
    for _ in 0..2 {
        done(&site, "PATCH volumes/a", json!({ "max_iops": null }));
        assert_eq!(limits(&site, "a"), json!([null, 20 * MIB]));
    }
    done(&site, "PUT volumes/a", json!({ "backend": "file", "path": "a.img" }));
    assert_eq!(limits(&site, "a"), json!([null, null]));
    assert!(queue.read(1, 0, 1) == pattern(1, BLOCK) && get(&site, "volumes/a")["uuid"] == uuid);

    for (field, value, cause) in [
        ("max_iops", json!(99), "at least 100"),
        ("max_iops", json!(0), "no limit"),
        ("max_iops", json!(u64::MAX), "too large"),
        ("max_bandwidth", json!("9MiB"), "at least 10MiB"),
        ("max_bandwidth", json!("200MB"), "200MiB"),
    ] {
        refused(&site, "PATCH volumes/a", json!({ field: value }), (400, field, cause));
    }
}

#[test]
fn a_reload_changes_them_under_a_connected_host() {
    let site = site(&[SCRATCH]);
    let _appliance = serve(&site);
    let mut controller = Host::new(&site, Transport::Tcp).connect("scratch");
    let mut queue = controller.io_queue();
    queue.write(1, 0, &pattern(1, BLOCK)).ok();
    let limit = |line: &str| configure(&site, &[&SCRATCH.replace("size =", &format!("{line}\nsize ="))]);
    for (line, wanted) in [("max_iops = 100", json!([100, null])), ("", json!([null, null]))] {
        limit(line);
        done(&site, "POST reload", NONE);
        assert_eq!(limits(&site, "scratch"), wanted);
        assert!(queue.read(1, 0, 1) == pattern(1, BLOCK));
    }
    limit("max_iops = 10");
    refused(&site, "POST reload", NONE, (400, "", "max_iops must be at least 100"));
}

#[test]
fn the_commands_set_show_and_remove_them() {
    let site = site(&[]);
    let _appliance = serve(&site);
    shows(
        &site,
        "volume create a --backend null --size 1M --max-iops 500",
        "a api null 1MiB 4KiB online 0B 500 ",
    );
    shows(&site, "volume set a --max-bandwidth 1G", "a api null 1MiB 4KiB online 0B 500 1GiB ");
    assert_eq!(answer(&site, "volume set a --max-iops None")["max_bandwidth"], 1 << 30);
    assert!(!run(&site, "volume set a --max-bandwidth none").contains("MAX_"));
    let output = attempt(&site, "volume set a --max-iops 20k");
    assert!(
        output.status.code() == Some(2) && String::from_utf8_lossy(&output.stderr).contains("or write none")
    );
}
