//! An appliance, a bridge and a host, each in a network namespace of its own.
#![allow(unsafe_code)]

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use rustix::thread::{UnshareFlags, unshare_unsafe};
use support::{Site, program};

pub const LISTENER: &str = "192.0.2.1:4430";

/// It lasts as long as a process in it, which ends with its standard input.
pub struct Namespace(Child);

impl Namespace {
    fn new() -> Self {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "echo && exec cat"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut namespace = Self(command.spawn().unwrap());
        assert_eq!(
            BufReader::new(namespace.0.stdout.take().unwrap()).read_line(&mut String::new()).unwrap(),
            1
        );
        namespace
    }

    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/ns/net", self.0.id())).arg(program).stdin(Stdio::null());
        command
    }

    #[track_caller]
    pub fn run(&self, script: &str) {
        succeed(self.command("sh"), script);
    }

    /// Replaces the rules for what arrives here.
    pub fn filter(&self, rules: &str) {
        self.run(&format!(
            "nft 'flush ruleset; table ip test {{ chain input {{ type filter hook input priority 0; {rules}; }}; }}'"
        ));
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        self.0.wait().unwrap();
    }
}

#[track_caller]
fn succeed(mut shell: Command, script: &str) {
    assert!(shell.args(["-ec", script]).status().unwrap().success(), "{script}");
}

/// The thread that makes it, and what that starts, is on the appliance's machine.
pub struct Lab {
    pub site: Site,
    /// Its ports are `to-appliance` and `to-host`.
    pub switch: Namespace,
    pub host: Namespace,
}

impl Lab {
    pub fn new(parts: &[&str]) -> Self {
        // SAFETY: descriptors stay shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("this test needs root");
        // The admin API stays on loopback.
        let site = Site::new(&[&parts.concat().replace("{ip}", "192.0.2.1")]);
        let lab = Self { site, switch: Namespace::new(), host: Namespace::new() };
        // A veth would carry a whole batch as one packet, whatever its MTU, and nftables would drop it whole.
        let plug = |port, address| {
            format!(
                "ip link add eth0 mtu 9000 gso_max_segs 1 type veth peer name {port} mtu 9000 netns {}
                 ip address add {address}/24 dev eth0; ip link set eth0 up; ip link set lo up",
                lab.switch.0.id()
            )
        };
        succeed(Command::new("sh"), &plug("to-appliance", "192.0.2.1"));
        lab.host.run(&plug("to-host", "192.0.2.2"));
        lab.switch.run(
            "ip link add bridge0 up type bridge
             for port in to-appliance to-host; do ip link set $port master bridge0 up; done",
        );
        lab
    }

    /// `rocewell` on the host.
    pub fn rocewell(&self, line: &str) -> Command {
        let mut command = self.host.command(program());
        command.args(line.split_whitespace());
        command
    }

    /// Replaces the rules for what the switch forwards.
    pub fn drop_on_the_way(&self, condition: &str) {
        self.switch.run(&format!(
            "nft 'flush ruleset
             table bridge test {{ chain forward {{ type filter hook forward priority 0; {condition} drop; }}; }}'"
        ));
    }
}
