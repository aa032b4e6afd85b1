//! Pools in Ceph, driven by the API and checked with Ceph's own tools.

mod crashes;
mod lifecycle;
mod sharing;

use std::thread::sleep;
use std::time::Duration;

use crate::cluster::*;
use support::nvme::*;
use support::operator::{NONE, json, rewrite, send};

/// The objects that stay in a Ceph pool that has had images.
const LASTING: [&str; 4] = ["rbd_directory", "rbd_info", "rbd_trash", "rocewell.pool"];

impl Cluster {
    /// Its objects are of 1 MiB, so that small volumes have several.
    fn for_pools() -> Self {
        let cluster = Self::start(&["--manager"]);
        let config = std::fs::read_to_string(cluster.path("ceph.conf")).unwrap();
        std::fs::write(cluster.path("ceph.conf"), config + "[client]\nrbd_default_order = 20\n").unwrap();
        cluster
    }

    /// With the pool `p`.
    fn pool_gateway(&self, id: u32, overcommit: bool) -> Site {
        site(&[&format!(
            "[gateway]\nid = {id}\ntakeover_seconds = 3\n\
             [[pool]]\nname = 'p'\nbackend = 'rbd'\nceph_pool = 'rbd'\nceph_config = {:?}\nceph_user = 'gateway'\n\
             overcommit = {overcommit}\n",
            self.path("ceph.conf")
        )])
    }

    fn lines(&self, program: &str, arguments: &[&str]) -> Vec<String> {
        let output = String::from_utf8(self.run(program, arguments)).unwrap();
        let mut lines = Vec::from_iter(output.lines().map(String::from));
        lines.sort();
        lines
    }

    fn content(&self, volume: &str) -> Vec<u8> {
        self.export(&image(volume))
    }

    /// The names of all its RBD snapshots, those in the trash too.
    fn snapshots_of(&self, volume: &str) -> Vec<String> {
        let listed = self.rbd(&["snap", "ls", "--all", "--format=json", &image(volume)]);
        let listed: Vec<Value> = serde_json::from_slice(&listed).unwrap();
        listed.iter().map(|snapshot| snapshot["name"].as_str().unwrap().into()).collect()
    }

    /// The catalog's keys that begin so.
    fn records(&self, prefix: &str) -> Vec<String> {
        let mut keys = self.lines("rados", &["--pool=rbd", "listomapkeys", "rocewell.pool"]);
        keys.retain(|key| key.starts_with(prefix));
        keys
    }

    fn set_quota(&self, bytes: usize) {
        self.run("ceph", &["osd", "pool", "set-quota", "rbd", "max_bytes", &bytes.to_string()]);
    }

    /// Writes that take space then fail.
    fn fill(&self) {
        self.set_quota(1);
        let pools = || self.lines("ceph", &["osd", "pool", "ls", "detail"]).concat();
        eventually("the pool to be full", || pools().contains("full_quota"));
    }

    /// No image, trash entry, object or record is left.
    #[track_caller]
    fn expect_no_orphans(&self) {
        let mut left = Vec::new();
        eventually("the pool to be empty", || {
            let mut found = [self.lines("rados", &["--pool=rbd", "ls"]), self.records("")].concat();
            let is_own = |name: &str| name.starts_with("change/") || ["pool", "generation"].contains(&name);
            found.retain(|name| !LASTING.contains(&name.as_str()) && !is_own(name));
            if found != left {
                println!("{} are left, such as {:?}", found.len(), found.last());
            }
            left = found;
            left.is_empty()
        });
        assert_eq!(
            [self.lines("rbd", &["ls"]), self.lines("rbd", &["trash", "ls", "--all"])].concat(),
            [""; 0]
        );
    }
}

fn image(volume: &str) -> String {
    format!("rocewell.volume.{volume}")
}

/// For a probe that starts a process.
#[track_caller]
fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || {
        holds().then_some(()).or_else(|| {
            sleep(Duration::from_millis(300));
            None
        })
    });
}

#[track_caller]
fn get_when(site: &Site, route: &str, holds: impl Fn(&Value) -> bool) -> Value {
    wait_for(route, || {
        sleep(Duration::from_millis(20));
        site.try_send(&format!("GET {route}"), &NONE).map(|(_, answer)| answer).filter(&holds)
    })
}

#[track_caller]
fn in_state(site: &Site, route: &str, state: &str) -> Value {
    get_when(site, route, |answer| answer["state"] == state)
}

#[track_caller]
fn serve_pool(site: &Site) -> Appliance<'_> {
    let appliance = serve(site);
    in_state(site, "pools/p", "online");
    appliance
}

/// On a busy machine it may still be under way.
#[track_caller]
fn accepted(site: &Site, request: &str, body: Value) -> Value {
    let (code, answer) = send(site, request, body);
    assert!((200..300).contains(&code), "{request}: {code} {answer}");
    answer
}

#[track_caller]
fn expect_refusal(site: &Site, request: &str, body: Value, code: &str, cause: &str) {
    let (_, answer) = send(site, request, body);
    assert!(
        answer["code"] == code && answer["error"].as_str().unwrap().contains(cause),
        "{request}: {answer}"
    );
}

#[track_caller]
fn create(site: &Site, name: &str, mut fields: Value) -> Value {
    fields["name"] = name.into();
    accepted(site, "POST volumes", fields);
    get_when(site, &format!("volumes/{name}"), |it| it["state"] == "online" || it["state"] == "standby")
}

#[track_caller]
fn take_snapshot(site: &Site, name: &str, volume: &str) -> Value {
    accepted(site, "POST snapshots", json!({ "name": name, "volume": volume }));
    in_state(site, &format!("snapshots/{name}"), "ready")
}

/// As NSID 1 of an export of the same name.
#[track_caller]
fn export(site: &Site, volume: &str, state: &str) {
    accepted(
        site,
        "POST exports",
        json!({ "name": volume, "volumes": [{ "name": volume, "nsid": 1 }], "hosts": "any" }),
    );
    in_state(site, &format!("volumes/{volume}"), state);
}

/// Serves a volume that another gateway has made.
#[track_caller]
fn adopt(site: &Site, volume: &str) -> Value {
    get_when(site, "pools/p", |pool| pool["undeclared"].as_array().unwrap().contains(&volume.into()));
    create(site, volume, json!({}))
}

/// It has been disconnected when this returns.
fn as_host<T>(site: &Site, volume: &str, work: impl FnOnce(&mut Queue) -> T) -> T {
    in_state(site, &format!("volumes/{volume}"), "online");
    let mut controller = Host::new(site, Transport::Tcp).connect(volume);
    let outcome = work(&mut controller.io_queue());
    drop(controller);
    get_when(site, "connections", |connections| *connections == json!([]));
    outcome
}

fn write(site: &Site, volume: &str, offset: usize, data: &[u8]) {
    as_host(site, volume, |queue| {
        for (index, part) in data.chunks(MIB).enumerate() {
            queue.write(1, ((offset + index * MIB) / BLOCK) as u64, part).ok();
        }
    });
}

#[track_caller]
fn delete(site: &Site, routes: &[&str]) {
    for route in routes {
        accepted(site, &format!("DELETE {route}"), NONE);
        get_when(site, route.split('?').next().unwrap(), |answer| answer["code"] == "not_found");
    }
}
