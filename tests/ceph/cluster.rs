//! A cluster for each test, and appliances on it.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use rocewell_wire::nvme::log::{AnaGroup, AnaHeader, page};
use tempfile::TempDir;
use zerocopy::FromBytes;

use support::nvme::*;

/// In the twelfth word of Write Zeroes.
pub const DEALLOCATE: u32 = 1 << 25;

pub struct Cluster {
    directory: TempDir,
    script: Child,
}

impl Cluster {
    /// With these images of 16 MiB in the pool `rbd`.
    pub fn new(images: &[&str]) -> Self {
        let cluster = Self::start(&[]);
        for image in images {
            cluster.rbd(&["create", "--size=16M", "--object-size=1M", image]);
        }
        cluster
    }

    /// With these options of `tools/ceph-cluster`.
    pub fn start(options: &[&str]) -> Self {
        let directory = temporary_directory();
        let mut script = Command::new("setpriv");
        script.args(["--pdeathsig", "KILL", concat!(env!("CARGO_MANIFEST_DIR"), "/tools/ceph-cluster")]);
        script.arg(directory.path()).arg(loopback_address().to_string()).args(options);
        let script = script.spawn().unwrap();
        let mut cluster = Self { directory, script };
        wait_for("the cluster", || {
            assert_eq!(cluster.script.try_wait().unwrap(), None, "the cluster did not start");
            cluster.path("ready").exists().then_some(())
        });
        cluster
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).env("CEPH_CONF", self.path("ceph.conf")).stdin(Stdio::null());
        command
    }

    #[track_caller]
    pub fn run(&self, program: &str, arguments: &[&str]) -> Vec<u8> {
        let output = self.command(program, arguments).output().unwrap();
        assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }

    #[track_caller]
    pub fn rbd(&self, arguments: &[&str]) -> Vec<u8> {
        self.run("rbd", arguments)
    }

    pub fn export(&self, image: &str) -> Vec<u8> {
        self.rbd(&["export", image, "-"])
    }

    pub fn import(&self, image: &str, content: &[u8]) {
        fs::File::create(self.path("import")).unwrap().write_all(content).unwrap();
        self.rbd(&["import", "--object-size=1M", self.path("import").to_str().unwrap(), image]);
    }

    pub fn signal(&self, daemons: &[&str], what: Signal) {
        for daemon in daemons {
            signal(
                fs::read_to_string(self.path(&format!("{daemon}.pid"))).unwrap().trim().parse().unwrap(),
                what,
            );
        }
    }

    pub fn blocklist(&self) -> String {
        String::from_utf8(self.run("ceph", &["osd", "blocklist", "ls"])).unwrap()
    }

    /// What is left of the first entry's time.
    pub fn blocklisted_for(&self) -> Duration {
        let until =
            humantime::parse_rfc3339_weak(&self.blocklist().split_once(' ').unwrap().1[..19]).unwrap();
        until.duration_since(SystemTime::now()).unwrap()
    }

    /// The bytes of the image's objects that exist.
    pub fn used(&self, image: &str) -> Value {
        serde_json::from_slice::<Value>(&self.rbd(&["du", image, "--format=json"])).unwrap()["images"][0]["used_size"].take()
    }

    /// A `[[volume]]` table for the image of the same name.
    pub fn volume(&self, name: &str) -> String {
        format!(
            "[[volume]]\nname = '{name}'\nbackend = 'rbd'\npool = 'rbd'\nimage = '{name}'\n\
             ceph_config = {:?}\nceph_user = 'gateway'\n",
            self.path("ceph.conf")
        )
    }

    /// Its export `shared` has these images, from NSID 1.
    pub fn gateway(&self, id: u32, images: &[&str]) -> Site {
        let volumes = String::from_iter(images.iter().map(|image| self.volume(image)));
        site(&[&format!("[gateway]\nid = {id}\ntakeover_seconds = 3\n"), &volumes, &shared(images)])
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.script.kill();
        let _ = self.script.wait();
    }
}

pub fn shared(volumes: &[&str]) -> String {
    let namespaces = (1..).zip(volumes).map(|(nsid, name)| format!("{{ name = '{name}', nsid = {nsid} }},"));
    format!("[[export]]\nname = 'shared'\nhosts = 'any'\nvolumes = [{}]\n", String::from_iter(namespaces))
}

#[track_caller]
pub fn volume_when(appliance: &Appliance<'_>, name: &str, state: &str) -> Value {
    let status = appliance.status_when(state, |status| named(&status["volumes"], name)["state"] == state);
    named(&status["volumes"], name).clone()
}

/// Serves it, and waits for this state of the volume `a`.
#[track_caller]
pub fn serve_as<'a>(site: &'a Site, state: &str) -> Appliance<'a> {
    let appliance = serve(site);
    volume_when(&appliance, "a", state);
    appliance
}

/// The queue lasts as long as the controller.
pub fn connect(site: &Site, transport: Transport) -> (Controller, Queue) {
    let mut controller = Host::new(site, transport).connect("shared");
    let queue = controller.io_queue();
    (controller, queue)
}

/// The ANA state of each NSID, from 1.
pub fn ana_states(controller: &mut Controller) -> Vec<u8> {
    let log: [u8; 4096] = controller.log(page::ANA, NSID_ALL, 0);
    let (header, mut rest) = AnaHeader::read_from_prefix(&log).unwrap();
    let state = |nsid: u32| {
        let (group, members) = AnaGroup::read_from_prefix(rest).unwrap();
        assert_eq!(
            (group.id.get(), group.namespaces.get(), &members[..4]),
            (nsid, 1, &nsid.to_le_bytes()[..])
        );
        rest = &members[4..];
        group.state
    };
    (1..=header.groups.get().into()).map(state).collect()
}

#[track_caller]
pub fn succeed(site: &Site, arguments: &[&str]) -> Value {
    let output = site.admin(&[arguments, &["--json"]].concat());
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap_or_default()
}

pub fn signal_all(pids: [u32; 2], what: Signal) {
    pids.into_iter().for_each(|pid| signal(pid, what));
}
