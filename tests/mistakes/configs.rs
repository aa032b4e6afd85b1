//! Configs that are empty, cut short, or changed in ways that cannot be had.

use std::fs;

use crate::common::*;

const DATA: [u8; BLOCK] = [7; BLOCK];

#[test]
fn no_reload_or_restart_destroys_a_ram_volume_unless_it_is_forced() {
    let (kept, renamed) = ([ram("a", "1MiB"), export("'a'")], ram("b", "1MiB"));
    for forced in ["reload", "restart"] {
        let site = site(&[&kept[0], &kept[1]]);
        let appliance = serve(&site);
        connect(&site).1.write(1, 0, &DATA).ok();
        for parts in [&[][..], &[renamed.as_str()]] {
            configure(&site, parts);
            for said in [refusal(site.admin(&["reload"])), refusal(restart(&site, &[]))] {
                assert!(said.contains("RAM volume \"a\"") && said.contains("--force"), "{said}");
            }
        }
        configure(&site, &[&file("a", "1MiB")]);
        assert!(refusal(restart(&site, &[])).contains("RAM volume \"a\""));
        for nothing in ["", "# all gone\n\n", "\u{feff}"] {
            fs::write(site.path("rocewell.toml"), nothing).unwrap();
            assert!(refusal(site.admin(&["reload", "--force"])).contains("it is empty"));
            assert!(refusal(restart(&site, &["--force"])).contains("it is empty"));
        }
        configure(&site, &[]);
        signal(appliance.pid("supervisor"), Signal::HUP);
        expect_problem(&appliance, "config", "RAM volume");
        assert_eq!(connect(&site).1.read(1, 0, 1), DATA);

        succeeds(if forced == "reload" {
            site.admin(&["reload", "--force"])
        } else {
            restart(&site, &["--force"])
        });
        expect_ok(&appliance);
        configure(&site, &[&kept[0], &kept[1]]);
        succeeds(site.admin(&["reload"]));
        let (mut controller, mut queue) = connect(&site);
        identify(&mut controller, 1);
        assert_eq!(queue.read(1, 0, 1), [0; BLOCK]);
    }
}

/// As after a restart by systemd, which nothing can refuse. Here the file changes after the restart's check.
#[test]
fn a_start_that_finds_a_ram_volume_undeclared_keeps_its_content() {
    let parts = [ram("a", "1MiB"), export("'a'")];
    let site = site(&[]);
    fs::copy(site.path("rocewell.toml"), site.path("cut-short")).unwrap();
    configure(&site, &[&parts[0], &parts[1]]);
    let program = site.path("rocewell");
    std::os::unix::fs::symlink(support::program(), &program).unwrap();
    let mut command = std::process::Command::new(&program);
    command.args(site.command("serve").get_args()).current_dir(site.path(""));
    let mut appliance = site.spawn_as(command);
    appliance.wait_until_healthy();
    connect(&site).1.write(1, 0, &DATA).ok();
    let script = format!(
        "#!/bin/sh\n[ \"$1\" != serve ] || cp cut-short rocewell.toml\nexec {} \"$@\"\n",
        support::program()
    );
    fs::write(site.path("script"), script).unwrap();
    // By another process: a descriptor that a parallel test's child inherited would keep it from running.
    succeeds(std::process::Command::new("install").arg(site.path("script")).arg(&program).output().unwrap());
    succeeds(restart(&site, &[]));

    expect_problem(&appliance, "volume a", "still has its content");
    appliance.crash("dataplane");
    refused(
        &site,
        "POST volumes",
        json!({ "name": "a", "backend": "ram", "size": "1MiB" }),
        (409, "name", "content"),
    );
    configure(&site, &[&ram("b", "1MiB")]);
    succeeds(site.admin(&["reload"]));
    configure(&site, &[]);
    assert!(
        refusal(site.admin(&["reload"])).contains("volume a is no longer declared, and would be freed too")
    );
    configure(&site, &[&parts[0], &parts[1], &ram("b", "1MiB")]);
    succeeds(site.admin(&["reload"]));
    expect_ok(&appliance);
    assert_eq!(connect(&site).1.read(1, 0, 1), DATA);
}

#[test]
fn a_raised_size_takes_effect_on_every_path_and_a_lowered_one_is_reported() {
    let site = site(&[]);
    let declare = |size| configure(&site, &[&file("a", size), &ram("r", size)]);
    let sizes = |appliance: &Appliance<'_>| ["a", "r"].map(|name| volume(appliance, name)["size"].take());
    declare("1MiB");
    serve(&site).stop();
    declare("2MiB");
    let appliance = serve(&site);
    assert_eq!(sizes(&appliance), [2 * MIB; 2]);
    declare("3MiB");
    succeeds(site.command("check").output().unwrap());
    succeeds(restart(&site, &[]));
    assert_eq!(sizes(&appliance), [3 * MIB; 2]);
    declare("4MiB");
    succeeds(site.admin(&["reload"]));
    assert_eq!(sizes(&appliance), [4 * MIB; 2]);

    declare("3MiB");
    assert!(refusal(site.command("check").output().unwrap()).contains("never shrinks"));
    for said in [refusal(site.admin(&["reload"])), refusal(restart(&site, &[]))] {
        assert_eq!(said.matches("has 4MiB, and never shrinks").count(), 2, "{said}");
    }
    succeeds(restart(&site, &["--force"]));
    for name in ["volume a", "volume r"] {
        assert_eq!(expect_problem(&appliance, name, "lowered"), "set it to 4MiB");
    }
    assert_eq!(sizes(&appliance), [4 * MIB; 2]);
}

/// A round trip and a view for each volume would make the time grow with the square of their number.
#[test]
fn a_reload_of_many_volumes_wakes_control_a_few_times_and_not_for_each() {
    let volumes = String::from_iter((0..300).map(|index| file(&format!("v{index}"), "4KiB")));
    let site = site(&[&volumes]);
    let appliance = serve(&site);
    expect_ok(&appliance);
    let control = appliance.pid("control");
    let switches = || {
        let status = fs::read_to_string(format!("/proc/{control}/status")).unwrap();
        let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        count.unwrap().trim().parse::<u32>().unwrap()
    };
    let before = switches();
    succeeds(site.admin(&["reload"]));
    assert!(switches() - before < 150);
}

#[test]
fn a_lost_state_file_is_written_again_and_destroys_no_ram_volume() {
    let site = site(&[]);
    let appliance = serve(&site);
    create_volume(&site, "a", "ram");
    create_export(&site, &["a"]);
    connect(&site).1.write(1, 0, &DATA).ok();
    let path = site.path("state/state.json");
    let saved = fs::read(&path).unwrap();
    fs::remove_file(&path).unwrap();
    assert!(wait_for("it to be written", || fs::read(&path).ok()) == saved);

    let control = appliance.pid("control");
    signal(control, Signal::STOP);
    fs::remove_file(&path).unwrap();
    signal(control, Signal::KILL);
    expect_problem(&appliance, "volume a", "still has its content");
    fs::write(&path, saved).unwrap();
    succeeds(restart(&site, &[]));
    expect_ok(&appliance);
    assert_eq!(connect(&site).1.read(1, 0, 1), DATA);
}
