//! Names of the greatest length.

use support::direct::client::*;
use support::direct::*;

use crate::kinds::get;

/// They differ only at their ends, where a cut would make them one.
fn long(last: char) -> String {
    format!("{}{last}", "n".repeat(127))
}

#[test]
fn names_of_128_bytes_work_everywhere_and_survive_crashes() {
    let site = direct_site(&[]);
    let appliance = serve(&site);
    let name = long('x');
    let put = |list: &str, name: &str, body| done(&site, &format!("PUT {list}/{name}"), body);
    put("pools", &name, json!({ "path": "pool", "overcommit": true }));
    put("listeners", &name, json!({ "protocol": "nvme-tcp", "address": site.address(4421) }));
    put("access-keys", &name, json!({}));
    let volumes = [
        (long('a'), json!({ "backend": "ram", "size": MIB })),
        (long('b'), json!({ "backend": "ram", "size": MIB })),
        (long('c'), json!({ "backend": "file", "path": long('c'), "size": MIB, "write_cache": true })),
        (long('d'), json!({ "size": MIB, "write_cache": true })),
    ];
    let names = volumes.map(|(name, body)| put("volumes", &name, body)["name"].take());
    put("exports", &name, json!({ "volumes": names, "hosts": "any" }));
    let host = Host { address: site.address(4421), ..Host::new(&site, Transport::Tcp) };
    let mut controller = host.connect(&name);
    let mut queue = controller.io_queue();
    (1..=4).for_each(|nsid| drop(queue.write(nsid, 0, &pattern(nsid.into(), BLOCK)).ok()));
    let metrics = appliance.get("/metrics");
    assert!(names.iter().all(|name| metrics.as_str().unwrap().contains(&format!("volume={name}"))));

    appliance.crash("dataplane");
    appliance.crash("control");
    let mut controller = host.connect(&name);
    let mut queue = controller.io_queue();
    assert!((1..=4).all(|nsid| queue.read(nsid, 0, 1) == pattern(nsid.into(), BLOCK)));
    let mut nic = Nic::new();
    let _channel = nic.session(&site, &name, 0, 1);
    assert_eq!(nic.request(0, &message(READ, 4096, 0, 0)), (0, 0));
    assert!(nic.memory().slice(0, BLOCK).to_vec() == pattern(1, BLOCK));
    assert_eq!(get(&site, &format!("access-keys/{name}"))["reason"], NONE);
    assert_eq!(appliance.status()["health"], "ok");

    refused(&site, &format!("PUT volumes/{name}n"), json!({ "size": MIB }), (400, "name", "1 to 128"));
}
