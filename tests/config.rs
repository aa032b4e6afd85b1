//! What `serve` and `check` refuse before anything starts.

use std::fs;
use std::net::TcpListener;

use support::{SCRATCH, Site, TCP_LISTENER, refusal, rocewell};

fn refused_by(subcommand: &str, site: &Site) -> String {
    refusal(site.command(subcommand).output().unwrap())
}

#[track_caller]
fn assert_names(said: &str, line: usize, cause: &str) {
    let place = format!("rocewell.toml:{line}: ");
    assert!(said.lines().any(|said| said.contains(&place) && said.contains(cause)), "{said}");
}

#[test]
fn a_bad_config_gets_file_line_and_cause_and_nothing_starts() {
    for (text, line, cause) in [
        ("[dataplane]\ncore = [0]", 5, "unknown field `core`"),
        ("[dataplane]\nidle = sleep", 5, "quoted"),
        ("[dataplane]\ncores = [1023]", 5, "core 1023 is not available"),
        ("[[bucket]]\nname = 'models'", 4, "missing field `path`"),
        ("[[pool]]\nname = 'p'", 4, "needs the path"),
        ("[[volume]]\nname = 'v'\npool = 'gone'\nsize = '1M'", 6, "no pool named \"gone\""),
        ("[[export]]\nname = 'e'\nhosts = 'any'\nvolumes = ['gone']", 7, "no volume named \"gone\""),
    ] {
        let site = Site::new(&[text]);
        assert_names(&refused_by("serve", &site), line, cause);
        assert_names(&refused_by("check", &site), line, cause);
        assert!(!site.path("state").exists());
    }
}

#[test]
fn a_file_that_is_not_a_config_is_named() {
    let site = Site::new(&[]);
    fs::write(site.path("rocewell.toml"), b"# fine\n# caf\xe9\n").unwrap();
    assert_names(&refused_by("serve", &site), 2, "UTF-8");
    fs::remove_file(site.path("rocewell.toml")).unwrap();
    assert!(refused_by("serve", &site).contains("rocewell.toml: cannot read it: No such file"));
}

#[test]
fn check_passes_a_good_config_and_changes_nothing() {
    let site = Site::new(&[
        TCP_LISTENER,
        SCRATCH,
        "[[volume]]\nname = 'f'\nbackend = 'file'\npath = 'f'\nsize = '1M'",
    ]);
    let output = site.command("check").output().unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    assert!(
        output.status.success() && said.contains("19MiB of RAM volumes") && said.ends_with("ok\n"),
        "{said}"
    );
    assert!(!site.path("state").exists() && !site.path("f").exists());
}

#[test]
fn check_names_every_problem_with_the_machine() {
    let site = Site::new(&[
        "[[volume]]\nname = 'a'\nbackend = 'file'\npath = 'absent'\n",
        "[[volume]]\nname = 'b'\nbackend = 'file'\npath = 'unmounted/b'\nsize = '1M'\n",
        "[[volume]]\nname = 'c'\nbackend = 'file'\npath = '.'\n",
        "[[volume]]\nname = 'd'\nbackend = 'ram'\nsize = '1PiB'\n",
    ]);
    fs::write(site.path("state"), "").unwrap();
    assert!(refused_by("check", &site).contains("Not a directory"));
    fs::remove_file(site.path("state")).unwrap();
    let said = refused_by("check", &site);
    assert_names(&said, 7, "give a size");
    assert_names(&said, 11, "make or mount it");
    assert_names(&said, 16, "neither a file nor a block device");
    assert_names(&said, 20, "90% of the memory");
}

#[test]
fn a_state_file_that_cannot_be_understood_is_left_alone() {
    let site = Site::new(&[SCRATCH]);
    fs::create_dir(site.path("state")).unwrap();
    for (content, cause) in
        [("", "damaged"), ("{\"format\":1,\"vol", "damaged"), ("{\"format\":3}", "format 3")]
    {
        fs::write(site.path("state/state.json"), content).unwrap();
        for subcommand in ["serve", "check"] {
            let said = refused_by(subcommand, &site);
            assert!(said.contains("state.json") && said.contains(cause), "{said}");
        }
        assert_eq!(fs::read_to_string(site.path("state/state.json")).unwrap(), content);
    }
}

#[test]
fn an_admin_address_in_use_is_named() {
    let site = Site::new(&[]);
    let _squatter = TcpListener::bind(site.address(9420)).unwrap();
    assert_names(&refused_by("serve", &site), 3, "Address already in use");
}

#[test]
fn the_children_cannot_be_started_by_hand() {
    for child in ["control", "dataplane"] {
        assert!(refusal(rocewell().arg(child).output().unwrap()).contains("only `rocewell serve`"));
    }
}

#[test]
fn the_service_is_ordered_after_the_mounts_of_pools() {
    let site = Site::new(&[
        "[[pool]]\nname = 'p'\npath = '/srv/fast'\n",
        "[[pool]]\nname = 'q'\nbackend = 'rbd'\nceph_pool = 'rbd'\nceph_config = '/mnt/etc/ceph.conf'\n",
    ]);
    let said = String::from_utf8(site.command("paths").output().unwrap().stdout).unwrap();
    assert!(said.contains("/srv/fast\n") && said.contains("/mnt/etc/ceph.conf\n"), "{said}");
}
