//! `rocewell import`. The inputs are written here, in the forms that nvmetcli and SPDK save.

mod access;
mod files;
mod hosts;
mod nvmet;
mod spdk;

use std::fs;
use std::process::Output;

use rocewell_config::{Config, Source};
use serde_json::{Value, json};
use tempfile::TempDir;

const NVMET: &str = include_str!("nvmet.json");
const SPDK: &str = include_str!("spdk.json");

// What both of those have.
const NQN: &str = "nqn.2020-01.com.example:orders";
const UUID: &str = "6f1d3c52-8a47-4b0e-9c25-d7e84a1b3f60";
const DISK: &str = "/srv/example/orders.img";

const OTHER_NQN: &str = "nqn.2020-01.com.example:other";

fn saved_nvmet() -> Value {
    serde_json::from_str(NVMET).unwrap()
}

fn push(list: &mut Value, item: Value) {
    list.as_array_mut().unwrap().push(item);
}

/// An enabled namespace of nvmet, with a UUID that depends on `seed`.
fn namespace(nsid: u32, path: &str, seed: u8) -> Value {
    json!({ "nsid": nsid, "enable": 1, "device": { "path": path, "uuid": format!("{seed:02x}").repeat(16) } })
}

/// `spdk.json` with more calls.
fn saved_spdk(calls: &[(&str, Value)]) -> Value {
    let mut saved: Value = serde_json::from_str(SPDK).unwrap();
    for (method, parameters) in calls {
        push(&mut saved["subsystems"][3]["config"], json!({ "method": method, "params": parameters }));
    }
    saved
}

fn add_ns(nsid: u32, bdev: &str) -> (&'static str, Value) {
    ("nvmf_subsystem_add_ns", json!({ "nqn": NQN, "namespace": { "nsid": nsid, "bdev_name": bdev } }))
}

/// Runs the command in `directory`, on `saved` there.
fn attempt(directory: &TempDir, arguments: &str) -> Output {
    let mut command = support::rocewell();
    command
        .current_dir(directory)
        .args(["import", "saved"])
        .args(arguments.split_whitespace())
        .output()
        .unwrap()
}

fn holding(saved: impl AsRef<[u8]>) -> TempDir {
    let directory = support::temporary_directory();
    fs::write(directory.path().join("saved"), saved).unwrap();
    directory
}

struct Imported {
    directory: TempDir,
    report: String,
    text: String,
    config: Config,
}

/// A disk that this machine lacks has blocks of 512 bytes.
#[track_caller]
fn import(saved: &Value) -> Imported {
    import_from(holding(saved.to_string()), "--block-size 512")
}

#[track_caller]
fn import_from(directory: TempDir, arguments: &str) -> Imported {
    let output = attempt(&directory, &format!("--output new.toml {arguments}"));
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let path = directory.path().join("new.toml");
    let config = Source::read(Some(&path)).unwrap().parse().unwrap();
    let (report, text) = (String::from_utf8(output.stdout).unwrap(), fs::read_to_string(path).unwrap());
    Imported { directory, report, text, config }
}

impl Imported {
    /// One line of the report has all the parts, and the config keeps it as a comment.
    #[track_caller]
    fn says(&self, parts: &[&str]) {
        let found = self.report.lines().find(|line| parts.iter().all(|part| line.contains(part)));
        let line = found.unwrap_or_else(|| panic!("no line has {parts:?}:\n{}", self.report));
        assert!(self.text.contains(&format!("\n# {line}\n")), "{}", self.text);
    }

    /// Every TCP port of nvmet gets the warning about large commands.
    #[track_caller]
    fn is_complete(&self) {
        let is_fine = |line: &str| {
            line.starts_with("disk") || line.starts_with("wrote") || line.contains("max_sectors_kb")
        };
        assert!(self.report.lines().all(is_fine), "{}", self.report);
    }

    fn nsids(&self, export: usize) -> Vec<u32> {
        self.config.exports[export].volumes.iter().map(|each| each.nsid.unwrap()).collect()
    }

    fn hosts(&self, export: usize) -> Value {
        json!(self.config.exports[export].hosts)
    }

    /// The addresses at which hosts reach it.
    fn addresses(&self, export: usize) -> Vec<String> {
        let own = self.config.listeners.iter().filter(|listener| self.config.exports[export].is_on(listener));
        own.map(|listener| format!("{} {}", listener.protocol, listener.address)).collect()
    }
}
