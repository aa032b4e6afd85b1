//! What is done to the appliance.

use std::array;
use std::collections::BTreeMap;
use std::iter::Cycle;
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use rocewell::block::Disk;

use crate::clients::RAM_LOSSES;
use crate::mistakes::{self, Mistake};
use crate::snapshots;
use support::s3::*;

/// The supervisor makes a process that dies sooner than this wait for its restart.
const STABLE_AFTER: Duration = Duration::from_millis(10_200);
const SHORT_ROUND: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub enum Victim {
    Control,
    Dataplane,
    Any,
}

pub struct FaultInjector<'a> {
    pub appliance: Appliance<'a>,
    pub counts: BTreeMap<&'static str, u32>,
    site: &'a Site,
    mistakes: Cycle<array::IntoIter<Mistake, { mistakes::ALL.len() }>>,
}

fn nft(rules: &str) {
    assert!(Command::new("nft").arg(rules).status().unwrap().success());
}

impl<'a> FaultInjector<'a> {
    pub fn start(site: &'a Site) -> Self {
        Self {
            appliance: site.serve(),
            counts: BTreeMap::new(),
            site,
            mistakes: mistakes::ALL.into_iter().cycle(),
        }
    }

    /// An operator's mistakes, changes that must outlive a kill, lesser faults, and then the kill.
    pub fn round(&mut self, victim: Victim) {
        let length = if let Victim::Any = victim { SHORT_ROUND } else { STABLE_AFTER };
        let (site, end) = (self.site, Instant::now() + length);
        for (what, mistake) in Vec::from_iter(self.mistakes.by_ref().take(2)) {
            self.count(what);
            mistake(&self.appliance);
        }
        create_volume(site, "passing", if fastrand::bool() { "ram" } else { "file" });
        create_export(site, &["passing"]);
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let moment = Duration::from_millis(fastrand::u64(100..1500)).min(left);
            match fastrand::u8(0..8) {
                0 => self.lose_packets(2, moment),
                1 => self.lose_packets(100, moment),
                2 => self.storm(),
                3 => self.drop_connection(),
                _ => sleep(moment),
            }
        }
        done(site, "PATCH volumes/passing", json!({ "size": "2MiB" }));
        self.kill(victim);
        let is_ready = |status: &Value| {
            let all = |list: &str, state| {
                status[list].as_array().unwrap().iter().all(|each| each["state"] == state)
            };
            all("volumes", "online") && all("listeners", "listening") && all("buckets", "online")
        };
        let status = self.appliance.status_when("everything to come back", is_ready);
        assert_eq!(named(&status["volumes"], "passing")["size"], 2 * MIB);
        done(site, "DELETE exports/e", NONE);
        done(site, "DELETE volumes/passing", NONE);
        _ = std::fs::remove_file(site.path("data/passing.img"));
    }

    /// A client that was cut off leaves a connection until its time-out.
    pub fn await_no_connections(&self) {
        let deadline = Instant::now() + 5 * TIMEOUT;
        while let left @ [_, ..] = &self.appliance.get("/api/v1/connections").as_array().unwrap()[..] {
            assert!(Instant::now() < deadline, "these stay: {left:?}");
            sleep(Duration::from_millis(200));
        }
        let is_empty = |pool: &Value| pool["buffers_in_use"] == 0 && pool["loans_in_use"] == 0;
        wait_for("the pools", || {
            self.appliance.stats()["pools"].as_object().unwrap().values().all(is_empty).then_some(())
        });
        expect_nothing_held(&self.appliance);
    }

    fn count(&mut self, what: &'static str) {
        *self.counts.entry(what).or_default() += 1;
    }

    fn kill(&mut self, victim: Victim) {
        self.count("kills");
        if snapshots::await_change() {
            self.count("kills during a snapshot, clone or rollback");
        }
        match (victim, fastrand::u8(0..4)) {
            (Victim::Control, _) | (Victim::Any, 0) => self.appliance.crash("control"),
            (Victim::Dataplane, _) | (Victim::Any, 1) => self.appliance.crash("dataplane"),
            (Victim::Any, _) => {
                self.count("kills of everything");
                self.appliance.kill();
                RAM_LOSSES.fetch_add(1, Ordering::SeqCst);
                self.appliance = self.site.serve();
            }
        }
    }

    fn lose_packets(&mut self, percent: u8, length: Duration) {
        self.count("periods of loss");
        nft(&format!(
            "add table ip soak; add chain ip soak arriving {{ type filter hook input priority 0; }}
             add rule ip soak arriving numgen random mod 100 <= {} drop",
            percent - 1
        ));
        sleep(length);
        nft("delete table ip soak");
    }

    fn storm(&mut self) {
        self.count("storms");
        let site = self.site;
        let ports = [4420, 4430, S3_PORT].into_iter().cycle().take(150);
        let _silent = Vec::from_iter(ports.map(|port| TcpStream::connect(site.address(port)).unwrap()));
        for url in [site.url("rdma", "e"), site.url("tcp", "e"), format!("direct://{}/e", site.address(4430))]
        {
            (0..4).for_each(|_| Disk::open(&url).and_then(|mut disk| disk.write_at(&[1; BLOCK], 0)).unwrap());
        }
    }

    fn drop_connection(&mut self) {
        self.count("dropped connections");
        if let Some(chosen) = fastrand::choice(self.appliance.get("/api/v1/connections").as_array().unwrap())
        {
            let (code, answer) = send(self.site, &format!("DELETE connections/{}", chosen["id"]), NONE);
            assert!(matches!(code, 200..300 | 404), "{answer}");
        }
    }
}
