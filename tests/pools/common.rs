//! What the subjects share.

pub use std::fs;
use std::path::Path;

use rocewell_wire::nvme::identify::{Namespace, cns};
use rocewell_wire::nvme::opcode::nvm;
use rocewell_wire::nvme::{Command, Status};

pub use support::filesystem::{Filesystem, Kind, SMALLEST_BYTES};
pub use support::operator::*;

/// The directory of pool `p`'s own files, in the site.
pub const POOL: &str = "data/p/rocewell-pool";
const TRANSFER_BYTES: usize = 128 << 10;

/// A table of the config file, for the directory `data/NAME`.
pub fn pool(name: &str) -> String {
    format!("[[pool]]\nname = '{name}'\npath = 'data/{name}'\n")
}

/// A table of the config file, in pool `p`.
pub fn declared(name: &str, lines: &str) -> String {
    format!("[[volume]]\nname = '{name}'\npool = 'p'\n{lines}\n")
}

/// `data` is a new filesystem.
pub fn on(kind: Kind, config: &[&str], test: impl FnOnce(&Site, &mut Filesystem)) {
    let site = site(config);
    if let Some(mut disk) = Filesystem::mount(kind, SMALLEST_BYTES, &site.path("data")) {
        test(&site, &mut disk);
    }
}

/// With an appliance that has the pool `p`.
pub fn with_pool(kind: Kind, test: impl FnOnce(&Site, &Appliance<'_>)) {
    on(kind, &[DIRECT_LISTENER, &pool("p")], |site, _| {
        let appliance = start(site);
        let processes = appliance.status()["processes"].take();
        test(site, &appliance);
        assert_eq!(appliance.status()["processes"], processes, "one has crashed");
    });
}

/// Waits until no pool and no volume is opening.
pub fn start(site: &Site) -> Appliance<'_> {
    let appliance = serve(site);
    for list in ["pools", "volumes"] {
        when(site, list, |all| all.as_array().unwrap().iter().all(|it| it["state"] != "opening"));
    }
    appliance
}

#[track_caller]
pub fn get(site: &Site, route: &str) -> Value {
    done(site, &format!("GET {route}"), NONE)
}

#[track_caller]
pub fn delete(site: &Site, route: &str) {
    done(site, &format!("DELETE {route}"), NONE);
}

/// Waits for such an answer.
#[track_caller]
pub fn when(site: &Site, route: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let start = std::time::Instant::now();
    wait_for(route, || {
        let answer = site.try_send(&format!("GET {route}"), &NONE).filter(|(status, _)| *status == 200);
        let answer = answer.map(|(_, answer)| answer);
        assert!(start.elapsed() < TIMEOUT / 2, "{route} stays {}", json!(answer));
        answer.filter(&holds)
    })
}

/// Waits for this state, and a reason that has these words.
#[track_caller]
pub fn expect_state(site: &Site, route: &str, state: &str, words: &str) -> Value {
    when(site, route, |it| it["state"] == state && it["reason"].as_str().unwrap_or_default().contains(words))
}

#[track_caller]
pub fn expect_problem(site: &Site, resource: &str, words: &str) {
    let is_it = |problem: &Value| problem["resource"] == resource && problem.to_string().contains(words);
    let status = when(site, "status", |status| status["problems"].as_array().unwrap().iter().any(is_it));
    assert_eq!(status["health"], "degraded");
}

#[track_caller]
pub fn expect_ok(site: &Site) {
    when(site, "status", |status| status["health"] == "ok");
}

/// The request must get this code and these words, and make or remove nothing.
#[track_caller]
pub fn expect_refusal(site: &Site, request: &str, body: Value, code: &str, words: &str) {
    let everything = || {
        let listed = ["pools", "volumes", "snapshots"].map(|list| {
            let (status, answer) = send(site, &format!("GET {list}"), NONE);
            if status == 200 { names(&answer) } else { vec![answer["code"].to_string()] }
        });
        let is_stored = |file: &String| file.contains("rocewell-pool/");
        (listed, Vec::from_iter(files(&site.path("data")).into_iter().filter(is_stored)))
    };
    let (before, (status, answer)) = (everything(), send(site, request, body.clone()));
    let is_told = answer["code"] == code && answer["error"].as_str().unwrap_or_default().contains(words);
    assert!(is_told && status >= 400, "{request} {body}: {status} {answer}");
    assert_eq!(everything(), before, "{request} {body}");
}

pub fn names(list: &Value) -> Vec<String> {
    let mut names =
        Vec::from_iter(list.as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().to_owned()));
    names.sort();
    names
}

/// Every file and directory beneath it, in order.
pub fn files(directory: &Path) -> Vec<String> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let name = entry.file_name().into_string().unwrap();
        found.extend(files(&entry.path()).into_iter().map(|inner| format!("{name}/{inner}")));
        found.push(name);
    }
    found.sort();
    found
}

/// What [`files`] gives for a pool that has these entries, such as `volumes/db`.
pub fn files_of(entries: &[impl AsRef<str>]) -> Vec<String> {
    let entries = entries
        .iter()
        .flat_map(|it| ["", "/data", "/record.json"].map(|end| format!("{}{end}", it.as_ref())));
    let mut all =
        Vec::from_iter(entries.chain(["drafts", "pool.json", "snapshots", "volumes"].map(String::from)));
    all.sort();
    all
}

#[track_caller]
pub fn create(site: &Site, name: &str, bytes: u64) -> Value {
    done(site, "POST volumes", json!({ "name": name, "size": bytes }))
}

#[track_caller]
pub fn snapshot(site: &Site, name: &str, volume: &str) -> Value {
    done(site, "POST snapshots", json!({ "name": name, "volume": volume }))
}

#[track_caller]
pub fn clone(site: &Site, name: &str, snapshot: &str) -> Value {
    done(site, "POST volumes", json!({ "name": name, "from_snapshot": snapshot }))
}

/// Once every host has been seen to leave.
#[track_caller]
pub fn roll_back(site: &Site, volume: &str, snapshot: &str) -> Value {
    when(site, "connections", |all| length(all) == 0);
    done(site, &format!("POST volumes/{volume}/rollback"), json!({ "snapshot": snapshot }))
}

/// The raw image of a snapshot or a volume, from its answer.
#[track_caller]
pub fn image(answer: &Value) -> Vec<u8> {
    fs::read(answer["stored_at"].as_str().unwrap()).unwrap()
}

/// Every 512 bytes differ. Unlike [`pattern`], it is quick in a build that is not optimised.
pub fn content(seed: u32, bytes: u64) -> Vec<u8> {
    let mut all = Vec::with_capacity(bytes as usize);
    (0..bytes / 512).for_each(|sector| all.extend((u64::from(seed) << 32 | sector).to_le_bytes().repeat(64)));
    all
}

/// With zeroes up to this size.
pub fn padded(data: &[u8], bytes: u64) -> Vec<u8> {
    [data, &vec![0; bytes as usize - data.len()]].concat()
}

/// A volume as a host has it. Offsets are in bytes.
pub struct Drive {
    pub queue: Queue,
    pub controller: Controller,
    pub size: u64,
    pub block_size: u64,
    pub nguid: [u8; 16],
}

impl Drive {
    /// Gives the volume an export of its name, unless there is one.
    #[track_caller]
    pub fn open(site: &Site, volume: &str) -> Self {
        if send(site, &format!("GET exports/{volume}"), NONE).0 == 404 {
            done(site, "POST exports", json!({ "name": volume, "volumes": [volume], "hosts": "any" }));
        }
        Self::connect(site, volume, Transport::Tcp)
    }

    #[track_caller]
    pub fn connect(site: &Site, export: &str, transport: Transport) -> Self {
        let mut controller = Host::new(site, transport).connect(export);
        let namespace: Namespace = controller.identify(cns::NAMESPACE, 1);
        let block_size = 1 << namespace.lbaf[usize::from(namespace.flbas & 15)].lbads;
        let (size, nguid) = (namespace.nsze.get() * block_size, namespace.nguid);
        Self { queue: controller.io_queue(), controller, size, block_size, nguid }
    }

    pub fn command(&self, opcode: u8, offset: u64, bytes: usize) -> Command {
        Command::io(opcode, 1, offset / self.block_size, (bytes as u64 / self.block_size) as u32)
    }

    /// Stops at the first failure.
    pub fn try_write(&mut self, offset: u64, data: &[u8]) -> Status {
        let write = |(offset, part): (u64, &[u8])| {
            let command = self.command(nvm::WRITE, offset, part.len());
            self.queue.run(command, Data::Out(part)).status
        };
        let parts = (offset..).step_by(TRANSFER_BYTES).zip(data.chunks(TRANSFER_BYTES));
        parts.map(write).find(|status| !status.is_success()).unwrap_or(Status::SUCCESS)
    }

    #[track_caller]
    pub fn write(&mut self, offset: u64, data: &[u8]) {
        assert_eq!(self.try_write(offset, data), Status::SUCCESS);
    }

    /// Writes all of it, and gives what it then holds.
    #[track_caller]
    pub fn fill(&mut self, seed: u32) -> Vec<u8> {
        let data = content(seed, self.size);
        self.write(0, &data);
        data
    }

    #[track_caller]
    pub fn read_all(&mut self) -> Vec<u8> {
        let mut all = Vec::new();
        for offset in (0..self.size).step_by(TRANSFER_BYTES) {
            let bytes = TRANSFER_BYTES.min((self.size - offset) as usize);
            let command = self.command(nvm::READ, offset, bytes);
            all.extend(self.queue.run(command, Data::In(bytes)).ok().data);
        }
        all
    }
}

/// What a new host reads.
#[track_caller]
pub fn read(site: &Site, volume: &str) -> Vec<u8> {
    Drive::open(site, volume).read_all()
}

/// With the export that [`Drive::open`] has made.
#[track_caller]
pub fn delete_exported(site: &Site, volume: &str) {
    delete(site, &format!("exports/{volume}"));
    delete(site, &format!("volumes/{volume}"));
}

/// Runs a script in the site's directory.
pub use support::s3::shell;
