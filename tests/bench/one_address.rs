//! Many soft RoCE clients on one local address.

use std::net::{Ipv4Addr, UdpSocket};
use std::process::{Child, Stdio};

use serde_json::Value;
use support::direct::{DIRECT_PORT, connections, direct_url};
use support::s3::{SECRET, bucket_url, s3_site};
use support::{DIRECT_LISTENER, RDMA_LISTENER, SCRATCH, Site, loopback_address, refusal, wait_for};

use crate::{STAMP_ALL, command, report};

const PROCESSES: usize = 36;

fn spawn(url: &str, source: Ipv4Addr, flags: &str) -> Child {
    let mut command = command(url, &format!("--json --source {source} --timeout 60 --depth 2 {flags}"));
    command.env("AWS_ACCESS_KEY_ID", "writer").env("AWS_SECRET_ACCESS_KEY", SECRET);
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn assert_succeeds(client: Child) {
    let output = client.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && said.contains("RDMA (soft") && !said.contains("RDMA failed"),
        "{said}"
    );
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["errors"] == 0 && report["operations"].as_u64() > Some(0), "{report}");
}

fn rpc_url(site: &Site) -> String {
    format!("rpc://{}", site.address(DIRECT_PORT))
}

#[test]
fn dozens_of_processes_share_an_address_and_the_appliances_own() {
    let site = s3_site(&[DIRECT_LISTENER, SCRATCH]);
    let _appliance = site.serve();
    let loads = [
        (site.url("rdma", "scratch"), "--once --verify --size 32KiB --span 1MiB"),
        (direct_url(&site, "scratch"), "--once --verify --size 32KiB --span 1MiB"),
        (rpc_url(&site), "--verify --size 64KiB --seconds 1 --rate 20"),
        (bucket_url(&site, "rdma"), "--once --pattern write --size 256KiB"),
    ];
    report(&site.url("tcp", "scratch"), &format!("{STAMP_ALL} --span 1MiB"));
    for source in [loopback_address(), site.ip] {
        let clients = loads.iter().cycle().take(PROCESSES).map(|(url, flags)| spawn(url, source, flags));
        Vec::from_iter(clients).into_iter().for_each(assert_succeeds);
    }
}

#[test]
fn nothing_goes_to_the_roce_port_of_a_client_that_lacks_it_even_after_a_crash() {
    let (site, source) = (Site::new(&[DIRECT_LISTENER, RDMA_LISTENER, SCRATCH]), loopback_address());
    let (appliance, neighbour) = (site.serve(), UdpSocket::bind((source, 4791)).unwrap());
    assert_succeeds(spawn(&rpc_url(&site), source, "--seconds 0.1"));
    wait_for("the caller to go", || connections(&appliance).is_empty().then_some(()));

    let client = spawn(&site.url("rdma", "scratch"), source, "--seconds 100");
    let is_busy = |each: &Value| each["queue"] == 1 && each["state"] == "live";
    wait_for("the I/O queue", || connections(&appliance).iter().any(is_busy).then_some(()));
    appliance.crash("dataplane");
    let said = refusal(client.wait_with_output().unwrap());
    assert!(said.contains("disconnected"), "{said}");
    neighbour.set_nonblocking(true).unwrap();
    assert!(neighbour.recv(&mut [0; 64]).is_err());
}
