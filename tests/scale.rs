//! Many volumes are all served: from the start, after a crash of each process, and as they change.
//!
//! `TEST_VOLUMES=1000` tries it near the limit, which takes minutes unless the binary is optimised.

use rocewell::block::Disk;
use support::operator::*;

const BLOCK: usize = 4096;

fn count() -> usize {
    std::env::var("TEST_VOLUMES").map_or(150, |count| count.parse().unwrap())
}

fn declared(number: usize) -> String {
    format!(
        "[[volume]]\nname = 'v{number}'\npool = 'p'\nsize = '64KiB'\n\
         [[export]]\nname = 'v{number}'\nvolumes = ['v{number}']\nhosts = 'any'\n"
    )
}

fn block_of(name: &str) -> Vec<u8> {
    name.bytes().cycle().take(BLOCK).collect()
}

fn open(site: &Site, export: &str) -> Disk {
    Disk::open(&site.url("tcp", export)).unwrap()
}

/// Control learns of volumes and their counters only as they change, so its lists show whether it missed any.
fn expect_served(appliance: &Appliance<'_>, total: usize, written: &[String]) {
    appliance.status_when("every volume", |status| {
        let volumes = status["volumes"].as_array().unwrap();
        volumes.len() == total && volumes.iter().all(|volume| volume["state"] == "online")
    });
    wait_for("their counters", || (appliance.stats()["volumes"].as_object()?.len() == total).then_some(()));
    for name in written {
        let mut block = vec![0; BLOCK];
        open(appliance.site, name).read_at(&mut block, 0).unwrap();
        assert!(block == block_of(name), "{name}");
    }
}

#[test]
fn many_volumes_are_served_across_crashes_and_changes() {
    let count = count();
    let volumes: String = (0..count).map(declared).collect();
    let site = site(&["[[pool]]\nname = 'p'\npath = 'data'\novercommit = true\n", &volumes]);
    let appliance = serve(&site);
    expect_served(&appliance, count, &[]);
    let mut written = Vec::from_iter([0, count / 2, count - 1].map(|number| format!("v{number}")));
    written.iter().for_each(|name| open(&site, name).write_at(&block_of(name), 0).unwrap());

    for process in ["dataplane", "control"] {
        appliance.crash(process);
        expect_served(&appliance, count, &written);
        let name = format!("after-{process}");
        done(&site, "POST volumes", json!({ "name": name, "size": BLOCK }));
        done(&site, "POST exports", json!({ "name": name, "volumes": [name], "hosts": "any" }));
        done(&site, &format!("PATCH volumes/{name}"), json!({ "size": 2 * BLOCK }));
        open(&site, &name).write_at(&block_of(&name).repeat(2), 0).unwrap();
        written.push(name.clone());
        expect_served(&appliance, count + 1, &written);

        written.pop();
        done(&site, &format!("DELETE exports/{name}"), NONE);
        assert!(Disk::open(&site.url("tcp", &name)).is_err());
        done(&site, &format!("DELETE volumes/{name}"), NONE);
        expect_served(&appliance, count, &written);
    }
    appliance.stop();
    expect_served(&serve(&site), count, &written);
}
