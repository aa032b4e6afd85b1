//! `rocewell bench` as its users see it: the report, the exit status, and what `--verify` catches.

mod lazy_target;
mod one_address;

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::{Command, Output, Stdio};

use lazy_target::LazyTarget;
use serde_json::{Value, json};
use support::{RDMA_LISTENER, SCRATCH, Site, TCP_LISTENER, loopback_address, refusal, rocewell};

const BLOCK: usize = 4096;
const BLOCKS: usize = 256;
const DISK: &str = "[[volume]]\nname = 'disk'\nbackend = 'file'\npath = 'disk.img'\nsize = '1MiB'\n\
                    [[export]]\nname = 'disk'\nvolumes = ['disk']\nhosts = 'any'\n";
const STAMP_ALL: &str = "--pattern write --once --verify --size 32KiB --depth 4";
const CHECK_ALL: &str = "--pattern read --once --verify";

fn command(url: &str, flags: &str) -> Command {
    let mut command = rocewell();
    command.args(["bench", url]).args(flags.split_whitespace());
    command
}

fn bench(url: &str, flags: &str) -> Output {
    command(url, flags).output().unwrap()
}

/// The report of a run that must succeed.
#[track_caller]
fn report(url: &str, flags: &str) -> Value {
    let output = bench(url, &format!("--json {flags}"));
    assert!(output.status.success(), "{flags}: {}", String::from_utf8_lossy(&output.stderr));
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(report["errors"], 0);
    report
}

/// A run that must connect, fail with this message, and still report.
#[track_caller]
fn assert_fails(url: &str, flags: &str, message: &str) {
    let output = bench(url, &format!("--json {flags}"));
    let printed = serde_json::from_slice::<Value>(&output.stdout);
    let said = refusal(output);
    assert!(said.contains(message), "{flags}: {said}");
    assert!(printed.unwrap()["errors"].as_u64().unwrap() > 0);
}

/// A run that must end with this status and message, and no report.
#[track_caller]
fn assert_refused(url: &str, flags: &str, status: i32, message: &str) {
    let output = bench(url, flags);
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.code() == Some(status) && said.contains(message), "{url} {flags}: {said}");
    assert!(output.stdout.is_empty());
}

fn read_disk(site: &Site) -> Vec<u8> {
    fs::read(site.path("disk.img")).unwrap()
}

/// Changes the volume behind the appliance's back.
fn write_disk(site: &Site, offset: usize, bytes: &[u8]) {
    let file = File::options().write(true).open(site.path("disk.img")).unwrap();
    file.write_all_at(bytes, offset as u64).unwrap();
    file.sync_all().unwrap();
}

#[test]
fn every_pattern_verifies_on_every_transport() {
    let site = Site::new(&[RDMA_LISTENER, TCP_LISTENER, SCRATCH]);
    let _appliance = site.serve();
    let links = [("rdma", ""), ("rdma", "--mtu 1024"), ("tcp", ""), ("tcp", "--header-digest --data-digest")];
    for (transport, link) in links {
        for pattern in ["write", "read", "randwrite", "randread", "mixed"] {
            // 28 whole operations and a short one.
            let flags =
                format!("{link} --pattern {pattern} --size 36KiB --span 1MiB --depth 8 --once --verify");
            let report = report(&site.url(transport, "scratch"), &flags);
            assert_eq!((&report["pattern"], &report["operations"]), (&json!(pattern), &json!(29)));
            assert_eq!(report["verify"], json!({"checked_blocks": 256, "unwritten_blocks": 0}), "{flags}");
        }
    }
}

#[test]
fn the_json_report_has_its_fields_and_they_agree() {
    let site = Site::new(&[RDMA_LISTENER, SCRATCH]);
    let _appliance = site.serve();
    let flags = "--seconds 0.2 --warmup 0.05 --size 8KiB --depth 4 --queues 2 --idle-queues 3";
    let report = report(&site.url("rdma", "scratch"), flags);
    let mut fields: Vec<_> = report.as_object().unwrap().keys().map(String::as_str).collect();
    fields.sort_unstable();
    let expected = "allocations bytes_per_second controllers depth errors idle_queues iops latency_us \
                    operations pattern queues seconds setup_us size";
    assert_eq!(fields.join(" "), expected);

    let number = |pointer: &str| report.pointer(pointer).unwrap().as_f64().unwrap();
    assert_eq!(["/size", "/depth", "/idle_queues", "/allocations"].map(number), [8192.0, 4.0, 3.0, 0.0]);
    let [first, second] = ["/queues/0/operations", "/queues/1/operations"].map(number);
    assert!(first >= 4.0 && second >= 4.0 && first + second == number("/operations"));
    let rate = number("/operations") / number("/seconds");
    assert!(
        (number("/iops") - rate).abs() < 1.0 && (number("/bytes_per_second") - rate * 8192.0).abs() < 1.0
    );
    let latencies = ["p50", "p99", "p999", "max"].map(|name| number(&format!("/latency_us/{name}")));
    assert!(latencies[0] > 0.0 && latencies.is_sorted() && number("/latency_us/mean") <= latencies[3]);
}

#[test]
fn it_only_reads_by_default_and_writes_only_within_the_span() {
    let site = Site::new(&[TCP_LISTENER, DISK]);
    let (_appliance, url) = (site.serve(), site.url("tcp", "disk"));
    let precious = vec![7; BLOCKS * BLOCK];
    write_disk(&site, 0, &precious);
    assert_eq!(report(&url, "--once")["pattern"], "randread");
    assert_fails(&url, "--once --verify", "holds neither a stamp nor zeros");
    assert!(read_disk(&site) == precious);

    report(&url, "--pattern randwrite --once --span 64KiB");
    let changed: Vec<_> = read_disk(&site).chunks(BLOCK).map(|block| block != [7; BLOCK]).collect();
    assert_eq!(changed, (0..BLOCKS).map(|block| block < 16).collect::<Vec<_>>());
}

#[test]
fn a_later_run_checks_the_stamps_of_earlier_ones() {
    let site = Site::new(&[RDMA_LISTENER, TCP_LISTENER, DISK]);
    let (appliance, url) = (site.serve(), site.url("rdma", "disk"));
    assert_fails(&url, CHECK_ALL, "nothing to verify");
    report(&url, &format!("{STAMP_ALL} --span 512KiB"));
    report(&url, &format!("{STAMP_ALL} --span 128KiB"));
    appliance.stop();
    let _appliance = site.serve();
    let found = report(&site.url("tcp", "disk"), CHECK_ALL);
    assert_eq!(found["verify"], json!({"checked_blocks": 128, "unwritten_blocks": 128}));
}

#[test]
fn verify_names_a_block_that_is_misplaced_stale_lost_or_damaged() {
    let site = Site::new(&[RDMA_LISTENER, DISK]);
    let (_appliance, url) = (site.serve(), site.url("rdma", "disk"));
    // At depth 1 every stamp vouches for all the blocks before it.
    let [old, new] = [(); 2].map(|()| {
        report(&url, "--pattern write --once --verify --size 32KiB --depth 1");
        read_disk(&site)
    });
    let block = |image: &[u8], index: usize| image[index * BLOCK..][..BLOCK].to_vec();
    let (mut flipped, mut torn) = (block(&new, 9), block(&new, 9));
    flipped[1000] ^= 1;
    torn[512..].copy_from_slice(&block(&old, 9)[512..]);
    for (content, message) in [
        (block(&new, 200), "block 9 is misplaced: it holds the data of block 200"),
        (block(&old, 9), "block 9 is stale"),
        (vec![0; BLOCK], "block 9 is stale"),
        (flipped, "block 9 is damaged or torn at byte 1000"),
        (torn, "block 9 is damaged or torn at byte 512"),
    ] {
        write_disk(&site, 9 * BLOCK, &content);
        assert_fails(&url, CHECK_ALL, message);
    }
    write_disk(&site, 9 * BLOCK, &block(&new, 9));
    assert_eq!(report(&url, CHECK_ALL)["verify"]["checked_blocks"], BLOCKS);
}

#[test]
fn verify_catches_a_volume_that_stores_nothing() {
    let site = Site::new(&[TCP_LISTENER, &SCRATCH.replace("'ram'", "'null'")]);
    let _appliance = site.serve();
    let flags = "--pattern write --once --verify --span 64KiB --depth 1";
    assert_fails(&site.url("tcp", "scratch"), flags, "block 0 is stale");
}

#[test]
fn verify_catches_a_read_that_succeeds_without_its_data() {
    let target = LazyTarget::start();
    assert_eq!(report(&target.url, "--once")["operations"], 128);
    assert_fails(&target.url, &format!("{CHECK_ALL} --depth 1"), "block 0 was not moved");
}

#[test]
fn a_failed_operation_is_reported() {
    let site = Site::new(&[TCP_LISTENER, &SCRATCH.replace("'ram'", "'ram'\nread_only = true")]);
    let _appliance = site.serve();
    assert_fails(&site.url("tcp", "scratch"), "--pattern write --depth 1", "a write of block 0 failed");
}

#[test]
fn it_shows_progress_and_reports_when_the_target_goes_away() {
    let site = Site::new(&[RDMA_LISTENER, SCRATCH]);
    let appliance = site.serve();
    let mut command = command(&site.url("rdma", "scratch"), "--seconds 60 --depth 1");
    let mut running = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(running.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("running: ") && line.contains(" IOPS, ")));
    appliance.stop();
    let said = lines.last().unwrap();
    let output = running.wait_with_output().unwrap();
    assert!(output.status.code() == Some(1) && !said.starts_with("running: "), "{said}");
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(printed.starts_with("operations  ") && printed.ends_with("errors      1\n"), "{printed}");
}

#[test]
fn bad_arguments_are_named_before_anything_connects() {
    let [tcp, rdma] = ["tcp", "rdma"].map(|transport| format!("nvme+{transport}://{}/x", loopback_address()));
    for (url, flags, status, message) in [
        ("iscsi://127.0.0.1/x", "", 2, "\"iscsi\" is not supported"),
        ("nvme+tcp://127.0.0.1:4420", "", 2, "NQN"),
        (&tcp, "--pattern trim", 2, "--pattern"),
        (&tcp, "--depth 0", 2, "--depth"),
        (&tcp, "--seconds 0", 2, "more than zero"),
        (&tcp, "--seconds nan", 2, "a number of seconds"),
        (&tcp, "--seconds 1 --once", 2, "cannot be used with"),
        (&tcp, "--size big", 2, "--size"),
        (&rdma, "--mtu 1500", 2, "carries 1024"),
        (&tcp, "--size 1000", 1, "a multiple of 512"),
        (&tcp, "--size 8MiB --depth 4096", 1, "of buffers"),
        (&tcp, "--mtu 1024", 1, "needs an nvme+rdma:// URL"),
        (&rdma, "--data-digest", 1, "need an nvme+tcp:// URL"),
        (&tcp, "--source ::1", 1, "both be IPv4"),
        (&tcp, "--cpu 100000", 1, "100000"),
    ] {
        assert_refused(url, flags, status, message);
    }
}

#[test]
fn what_the_target_cannot_do_is_named() {
    let private = "[[export]]\nname = 'private'\nhosts = ['nqn.2026-12.com.example:a']\n";
    let site = Site::new(&[RDMA_LISTENER, TCP_LISTENER, SCRATCH, private]);
    let _appliance = site.serve();
    for transport in ["rdma", "tcp"] {
        let [url, absent, private] = ["scratch", "absent", "private"].map(|name| site.url(transport, name));
        for (url, flags, message) in [
            (&url.replace(":4420", ":4499"), "", "cannot connect"),
            (&absent, "", "no subsystem"),
            (&private, "", "does not allow the host"),
            (&private, "--hostnqn nqn.2026-12.com.example:a", "has no namespace"),
            (&url, "--nsid 9", "no namespace 9"),
            (&url, "--size 512", "4096-byte blocks"),
            (&url, "--size 8MiB --depth 1", "the target's limit"),
            (&url, "--depth 5000", "the target's limit"),
            (&url, "--span 1GiB", "more than the namespace's"),
        ] {
            assert_refused(url, flags, 1, message);
        }
    }
}
