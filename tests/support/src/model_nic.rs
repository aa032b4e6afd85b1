//! An appliance on the model NIC of `tests/model-nic`, and the NVMe hosts behind that NIC.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::Value;
use tempfile::TempDir;

use crate::appliance::{Appliance, Site, repository, wait_for};

/// A listener named `rdma`.
pub const VERBS_LISTENER: &str =
    "[[listener]]\nname = 'rdma'\nprotocol = 'nvme-rdma'\nprovider = 'verbs'\naddress = '{ip}:4420'\n";

/// The directory of the model's libraries, which the first call builds.
pub fn libraries() -> &'static Path {
    static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
        let directory = repository().join("target/model-nic");
        let status =
            Command::new(repository().join("tests/model-nic/build")).arg(&directory).status().unwrap();
        assert!(status.success(), "the model NIC needs cc, libibverbs-dev and librdmacm-dev");
        directory
    });
    &DIRECTORY
}

pub struct ModelNic {
    pub profile: &'static str,
    /// Not the site's, whose path may be too long for a socket.
    directory: TempDir,
}

impl ModelNic {
    pub fn new(profile: &'static str) -> Self {
        Self { profile, directory: tempfile::tempdir().unwrap() }
    }

    pub fn has_shared_receives(&self) -> bool {
        self.profile != "e810"
    }

    /// Puts this NIC in the machine that `command` sees.
    pub fn install(&self, mut command: Command) -> Command {
        command.env("LD_LIBRARY_PATH", libraries()).env("MODEL_NIC_PROFILE", self.profile);
        command.env("MODEL_NIC_CONTROL", self.directory.path().join("control"));
        command
    }

    /// Starts the appliance, and waits for every listener.
    pub fn serve<'a>(&self, site: &'a Site) -> Appliance<'a> {
        let mut appliance = site.spawn_as(self.install(site.command("serve")));
        appliance.wait_until_healthy();
        appliance.status_when("the listeners", |status| {
            status["listeners"].as_array().unwrap().iter().all(|listener| listener["state"] == "listening")
        });
        appliance
    }

    /// The reply, or its error.
    pub fn try_request(&self, line: &str) -> Result<Value, String> {
        let path = self.directory.path().join("control");
        let (mut socket, mut reply) =
            (wait_for("the model NIC", || UnixStream::connect(&path).ok()), String::new());
        writeln!(socket, "{line}").unwrap();
        BufReader::new(socket).read_line(&mut reply).unwrap();
        let reply: Value = serde_json::from_str(&reply).map_err(|_| "the target has ended")?;
        reply["error"].as_str().map(str::to_owned).map_or(Ok(reply), Err)
    }

    #[track_caller]
    pub fn request(&self, line: &str) -> Value {
        self.try_request(line).unwrap_or_else(|error| panic!("{line}: {error}"))
    }

    #[track_caller]
    pub fn connect(&self, export: &str, keys: &str) -> Value {
        self.request(&format!("connect nqn=nqn.2026-12.io.rocewell:{export} {keys}"))
    }

    /// A verified run, in which some reads must meet known data, and all of those must be right.
    #[track_caller]
    pub fn verify(&self, keys: &str) -> Value {
        let result = self.request(&format!("run verify=1 {keys}"));
        assert!(
            result["failed"] == 0 && result["mismatches"] == 0 && result["verified"] != 0,
            "{keys}: {result}"
        );
        result
    }

    /// The report, which must have no violation.
    #[track_caller]
    pub fn report(&self) -> Value {
        let report = self.request("report");
        assert_eq!(report["violations"], serde_json::json!({}));
        report
    }
}
