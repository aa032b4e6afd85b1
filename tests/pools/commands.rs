//! Snapshots, clones and rollbacks by the commands, and what `check` and the metrics say of them.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use support::commands::*;
use support::filesystem::{Filesystem, Kind, SMALLEST_BYTES};
use support::operator::*;
use support::steps::with_steps;

fn mount(site: &Site, kind: Kind) -> Option<Filesystem> {
    Filesystem::mount(kind, SMALLEST_BYTES, &site.path("data"))
}

/// With the pool `p`, and its volume `db` in the export `e`.
fn serve_volume(site: &Site) -> Appliance<'_> {
    let appliance = serve(site);
    for line in
        ["pool create p --path .", "volume create db --size 8M", "export create e --volumes db --hosts any"]
    {
        run(site, line);
    }
    appliance
}

/// The host has gone when it returns.
fn with_host<T>(site: &Site, work: impl FnOnce(&mut Queue) -> T) -> T {
    let mut controller = Host::new(site, Transport::Tcp).connect("e");
    let outcome = work(&mut controller.io_queue());
    drop(controller);
    wait_for("the host to go", || (done(site, "GET connections", NONE) == json!([])).then_some(()));
    outcome
}

fn write(site: &Site, seed: u64) {
    with_host(site, |queue| queue.write(1, 0, &pattern(seed, BLOCK)).ok());
}

fn holds(site: &Site, nsid: u32, seed: u64) -> bool {
    with_host(site, |queue| queue.read(nsid, 0, 1) == pattern(seed, BLOCK))
}

#[test]
fn a_script_takes_a_snapshot_clones_it_and_rolls_back() {
    let site = site(&[]);
    let Some(_disk) = mount(&site, Kind::Xfs) else { return };
    let appliance = serve_volume(&site);
    write(&site, 1);
    shows(&site, "snapshot create s --volume db --label why=upgrade", "s db p ready 8MiB 4KiB 20");
    write(&site, 2);
    shows(&site, "volume create old --from-snapshot s --size 16M", "old api pool 16MiB 4KiB online p");
    shows(&site, "volume create new --from-volume db --read-only", "new api pool 8MiB 4KiB online p");
    run(&site, "export set e --volumes db=1,old=2,new=3");
    assert!(holds(&site, 2, 1) && holds(&site, 3, 2));

    run(&site, "snapshot create t --volume old");
    run(&site, "snapshot set t --label keep=1");
    let found = |filter: &str| length(&answer(&site, &format!("snapshot list {filter}")));
    assert_eq!(
        ["--volume db", "--pool p", "--label keep", "--volume db --label keep"].map(found),
        [1, 2, 1, 0]
    );
    let metrics = appliance.get("/metrics");
    for sample in [
        "rocewell_snapshot_size_bytes{snapshot=\"t\",volume=\"old\",pool=\"p\"} 16777216\n",
        "rocewell_snapshot_allocated_bytes{snapshot=\"s\",volume=\"db\",pool=\"p\"} 4096\n",
    ] {
        assert!(metrics.as_str().unwrap().contains(sample), "{sample}");
    }

    assert_eq!(with_host(&site, |_| failure(&site, "volume rollback db --to s"))["code"], "in_use");
    shows(&site, "volume rollback db --to s", "db api pool 8MiB 4KiB online");
    assert!(holds(&site, 1, 1));
    run(&site, "snapshot delete s");
    run(&site, "snapshot delete t --pool p");
    assert_eq!(found("--pool p"), 0);
}

#[test]
fn a_person_is_asked_before_a_rollback_and_before_a_snapshot_is_deleted() {
    let site = site(&[]);
    let Some(_disk) = mount(&site, Kind::Xfs) else { return };
    let _appliance = serve_volume(&site);
    write(&site, 1);
    let created = answer(&site, "snapshot create s --volume db")["created"].take();
    write(&site, 2);
    for (reply, status, seed) in [("n", 1, 2), ("Yes", 0, 1)] {
        let mut prompt = Prompt::of(&site, "volume rollback db --to s");
        assert!(
            prompt.screen().contains(&format!("since {}", created.as_str().unwrap())),
            "{}",
            prompt.screen()
        );
        assert!(prompt.reply(reply) == status && holds(&site, 1, seed), "{}", prompt.screen());
    }
    let mut prompt = Prompt::of(&site, "volume rollback db --to s");
    run(&site, "snapshot delete s");
    run(&site, "snapshot create s --volume db");
    assert!(prompt.reply("y") == 1 && prompt.screen().contains("has changed"), "{}", prompt.screen());

    for (reply, status, left) in [("n", 1, 1), ("y", 0, 0)] {
        assert_eq!(Prompt::of(&site, "snapshot delete s").reply(reply), status);
        assert_eq!(length(&answer(&site, "snapshot list")), left);
    }
}

/// Returns once the command has had its 202, and waits.
fn start_slow(site: &Site, line: &str) -> Child {
    let mut command = rocewell();
    command.args(line.split(' ')).args([
        "--json",
        "--admin",
        &site.address(9420).to_string(),
        "--token-file",
    ]);
    command.arg(site.path("state/admin.token")).stdout(Stdio::piped()).stderr(Stdio::piped());
    let (mut child, mut said) = (command.spawn().unwrap(), String::new());
    BufReader::new(child.stderr.as_mut().unwrap()).read_line(&mut said).unwrap();
    assert!(said.contains("is not done yet"), "{line}: {said}");
    child
}

/// The exit status and the JSON of a command whose first `call` in the pool outlasts the request, and then ends so.
fn outcome_when_held(line: &str, call: &'static str, errno: Option<i32>) -> Option<(i32, Value)> {
    let site = site(&[]);
    let _disk = mount(&site, Kind::Xfs)?;
    let mut outcome = None;
    with_steps(|steps| {
        let _appliance = serve_volume(&site);
        write(&site, 1);
        run(&site, "snapshot create s --volume db");
        steps.hold(move |step| step.call == call && !step.path.contains("state"));
        let mut child = start_slow(&site, line);
        if line.contains("--wait") {
            child.wait().unwrap();
        }
        steps.release(errno);
        let output = child.wait_with_output().unwrap();
        outcome = output.status.code().zip(Some(serde_json::from_slice(&output.stdout).unwrap_or(NONE)));
    });
    Some(outcome.unwrap())
}

/// Each case waits 20 s for its 202, so they run side by side.
#[test]
fn a_command_follows_slow_work_to_its_end_or_to_its_bound() {
    std::thread::scope(|scope| {
        for (line, call, errno, status, field, value) in [
            ("snapshot create t --volume db", "rename", None, 0, "state", json!("ready")),
            ("snapshot create t --volume db", "rename", Some(libc::EIO), 1, "code", json!("failed")),
            ("snapshot create t --volume db --wait 0", "rename", None, 1, "code", json!("pending")),
            ("volume create c --from-snapshot s", "reflink", None, 0, "state", json!("online")),
            ("volume create c --from-snapshot s", "reflink", Some(libc::EIO), 1, "code", json!("failed")),
            ("volume rollback db --to s", "reflink", None, 0, "state", json!("online")),
            ("snapshot delete s", "rename", None, 0, "code", NONE),
        ] {
            scope.spawn(move || {
                let Some((found, answer)) = outcome_when_held(line, call, errno) else { return };
                assert_eq!((found, &answer[field]), (status, &value), "{line}, {errno:?}: {answer}");
            });
        }
    });
}

#[test]
fn check_says_whether_a_pool_can_take_snapshots_and_names_one_whose_disk_has_gone() {
    for (kind, ability) in [(Kind::Xfs, "it can take snapshots"), (Kind::Ext4, "it cannot take snapshots")] {
        let site =
            site(&["[[pool]]\nname = 'p'\npath = 'data'\n[[volume]]\nname = 'v'\npool = 'p'\nsize = '1M'\n"]);
        let Some(mut disk) = mount(&site, kind) else { return };
        let output = site.command("check").output().unwrap();
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stdout).contains(ability),
            "{output:?}"
        );

        let appliance = serve(&site);
        appliance.status_when("the volume", |status| status["volumes"][0]["state"] == "online");
        appliance.stop();
        disk.unmount();
        let said = refusal(site.command("check").output().unwrap());
        assert!(said.lines().count() == 1 && said.contains("mount its disk"), "{said}");
    }
}
