//! What real NICs need of the appliance, where the soft provider and the kernel can show it.

use std::fs;
use std::process::Command;

use rocewell::block::Disk;
use rocewell_core::limits::OWN_RECEIVES_MAX;
use rocewell_engine::cpu;
use rocewell_engine::numa::Node;
use rocewell_wire::nvme::rdma::Request;
use support::direct::*;
use support::host::{Host, Queue, Transport};
use support::skipped;
use zerocopy::IntoBytes;

const UNSHARED: &str = "shared_receives = false\n";

fn output_of(mut command: Command) -> String {
    let output = command.output().unwrap();
    String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
}

#[test]
fn without_shared_receives_nvme_and_direct_move_data_and_leave_nothing() {
    let site = Site::new(&[RDMA_LISTENER, UNSHARED, DIRECT_LISTENER, UNSHARED, SCRATCH]);
    assert!(output_of(site.command("check")).contains("its own buffers, up to 260MiB for each core"));
    let appliance = serve(&site);
    let status = appliance.status();
    assert!(
        named(&status["listeners"], "rdma")["reason"].as_str().unwrap().contains("no shared receive queue")
    );
    let baseline = Resources::baseline(&appliance);
    for url in [site.url("rdma", "scratch"), direct_url(&site, "scratch")] {
        let mut disk = Disk::open(&url).unwrap();
        // More commands than a queue has receives.
        for (seed, length) in (0..).zip([4096, 4096, 12288].repeat(100)) {
            let (data, mut found) = (pattern(seed, length), vec![0; length]);
            disk.write_at(&data, seed * 4096).unwrap();
            disk.read_at(&mut found, seed * 4096).unwrap();
            assert!(found == data, "{url}");
        }
        disk.close().unwrap();
        let mut bench = rocewell();
        bench.args([
            "bench",
            &url,
            "--pattern",
            "write",
            "--size",
            "4KiB",
            "--depth",
            "64",
            "--once",
            "--verify",
        ]);
        assert!(bench.output().unwrap().status.success(), "{url}");
    }
    baseline.expect_again(&appliance);
}

#[test]
fn a_core_s_own_receives_are_bounded_and_strangers_make_room() {
    let site = Site::new(&[&one_core(), RDMA_LISTENER, UNSHARED, SCRATCH]);
    let appliance = serve(&site);
    let (queue_id, host_receive_size, host_send_size) = (1.into(), 256.into(), 255.into());
    let request = Request { queue_id, host_receive_size, host_send_size, ..Request::default() };
    let fitting = OWN_RECEIVES_MAX as usize / 256;
    let stranger = |_| Queue::over_rdma(site.address(4420), request.as_bytes()).unwrap();
    let mut strangers = Vec::from_iter((0..fitting).map(stranger));
    // None is evicted in its first second.
    std::thread::sleep(std::time::Duration::from_secs(1));
    strangers.extend((0..2).map(stranger));
    assert!(connections(&appliance).len() <= fitting);

    let mut controller = Host::new(&site, Transport::Rdma).connect("scratch");
    controller.io_queue().write(1, 0, &pattern(1, 4096)).ok();
}

/// A command that sees an RDMA device which owns the site's address, once the site's file `gid` has been written.
fn beside_a_device(site: &Site, subcommand: &str) -> Command {
    let script = "mount -t tmpfs tmpfs /sys/class && port=/sys/class/infiniband/mlx5_0/ports/1 \
                  && mkdir -p $port/gids $port/gid_attrs/types $port/gid_attrs/ndevs && ln -s \"$0\" $port/gids/3 \
                  && echo 'RoCE v2' >$port/gid_attrs/types/3 && echo lo >$port/gid_attrs/ndevs/3 && exec \"$@\"";
    let (inner, mut command) = (site.command(subcommand), Command::new("unshare"));
    command.args(["--map-root-user", "--mount", "sh", "-c", script]).arg(site.path("gid"));
    command.arg(inner.get_program()).args(inner.get_args());
    command
}

#[test]
fn soft_on_an_address_that_a_device_takes_is_a_problem() {
    let site = Site::new(&[RDMA_LISTENER, "provider = 'soft'\n", SCRATCH]);
    if !output_of(beside_a_device(&site, "check")).ends_with("ok\n") {
        return skipped("a mount namespace");
    }
    let mut appliance = site.spawn_as(beside_a_device(&site, "serve"));
    appliance.wait_until_healthy();
    assert_eq!(appliance.status()["health"], "ok");

    fs::write(site.path("gid"), site.ip.to_ipv6_mapped().to_string()).unwrap();
    let cause = format!("RDMA device mlx5_0 owns {}", site.ip);
    assert!(output_of(beside_a_device(&site, "check")).contains(&cause));
    let status = appliance.status_when("a problem", |status| status["health"] == "degraded");
    let problem = &status["problems"][0];
    assert!(
        problem["cause"].as_str().unwrap().contains(&cause) && problem["resource"] == "listener rdma",
        "{status}"
    );
}

#[test]
fn a_preference_for_a_node_ends_with_its_scope_and_yields_to_an_earlier_one() {
    let is_preferred =
        || fs::read_to_string("/proc/thread-self/numa_maps").is_ok_and(|maps| maps.contains(" prefer:"));
    let node = Node::of_cpu(cpu::allowed()[0]);
    if !fs::exists("/proc/self/numa_maps").unwrap() {
        return skipped("a NUMA policy");
    }
    let outer = node.prefer();
    drop(node.prefer());
    assert!(is_preferred());
    drop(outer);
    assert!(!is_preferred());
}
