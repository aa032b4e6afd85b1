//! A client that takes snapshots and clones of a pool's volume while it writes to it, and rolls it back. Each must
//! hold what the record of writes allows.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::clients::{BLOCKS, Blocks, Client, Outcome};
use crate::expected::Expected;
use support::s3::*;

pub const POOL_PATH: &str = "xfs";
const KEPT_MAX: usize = 4;

/// Those that were taken while the faults went on, and have been read back whole.
pub static CHECKED: AtomicU64 = AtomicU64::new(0);

static IS_CHANGING: AtomicBool = AtomicBool::new(false);

/// Waits a little for a snapshot, a clone or a rollback to be under way, so that a kill meets one.
pub fn await_change() -> bool {
    let deadline = Instant::now() + Duration::from_secs(1);
    while !IS_CHANGING.load(Ordering::Relaxed) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(fastrand::u64(1..20)));
    }
    IS_CHANGING.load(Ordering::Relaxed)
}

pub fn config() -> String {
    format!(
        "[[pool]]\nname = 'xfs'\npath = '{POOL_PATH}'\n[[volume]]\nname = 'source'\npool = 'xfs'\nsize = {}\n\
         [[export]]\nname = 'source'\nvolumes = ['source']\nhosts = 'any'\n",
        BLOCKS * BLOCK
    )
}

struct Snapshot {
    name: String,
    expected: Vec<Expected>,
    /// If it was not, then it may be there or not.
    is_acknowledged: bool,
    is_checked: bool,
}

pub struct Snapshots<'a> {
    site: &'a Site,
    source: Blocks,
    /// The oldest first.
    kept: VecDeque<Snapshot>,
    /// A rollback to the oldest has been asked for, and not answered.
    is_rolling_back: bool,
    /// Since the last audit.
    has_taken: bool,
    verified: u64,
}

impl<'a> Snapshots<'a> {
    pub fn new(site: &'a Site) -> Self {
        let source = Blocks::new(site.url("tcp", "source"), vec![Expected::default(); BLOCKS]);
        Self { site, source, kept: VecDeque::new(), is_rolling_back: false, has_taken: false, verified: 0 }
    }

    /// Writes until the request has been answered. Gives what it may have captured, and whether it succeeded.
    fn capture(&mut self, request: &str, body: Value) -> (Vec<Expected>, Outcome) {
        let (site, mut expected) = (self.site, self.source.expected().to_vec());
        thread::scope(|scope| {
            let call = scope.spawn(|| change(site, request, body).map_err(|error| error.to_string()));
            while !call.is_finished() && self.source.work().is_ok() {
                allow(&mut expected, self.source.expected());
            }
            allow(&mut expected, self.source.expected());
            (expected, call.join().unwrap().map_err(Into::into))
        })
    }

    fn take(&mut self) -> Outcome {
        let name = format!("s{}", fastrand::u64(..));
        let (expected, outcome) = self.capture("POST snapshots", json!({ "name": name, "volume": "source" }));
        self.has_taken |= outcome.is_ok();
        self.kept.push_back(Snapshot { name, expected, is_acknowledged: outcome.is_ok(), is_checked: false });
        outcome
    }

    /// Finishes whatever a fault has cut short, before anything more is written.
    fn recover(&mut self) -> Outcome {
        if let Some(last) = self.kept.back_mut().filter(|last| !last.is_acknowledged) {
            match ask(self.site, &format!("GET snapshots/{}", last.name), NONE)? {
                (404, _) => _ = self.kept.pop_back(),
                (_, snapshot) if snapshot["state"] == "ready" => last.is_acknowledged = true,
                (_, snapshot) => return Err(snapshot.to_string().into()),
            }
        }
        if self.is_rolling_back {
            self.source.disconnect();
            let Snapshot { name, expected, .. } = &self.kept[0];
            change(self.site, "POST volumes/source/rollback", json!({ "snapshot": name }))?;
            self.source.expected().iter_mut().zip(expected).for_each(|(cell, then)| cell.return_to(then));
            self.is_rolling_back = false;
        }
        while self.kept.len() > KEPT_MAX {
            remove(self.site, &format!("snapshots/{}", self.kept[0].name))?;
            self.kept.pop_front();
        }
        remove(self.site, "exports/clone")?;
        remove(self.site, "volumes/clone")
    }

    fn check_snapshot(&mut self, index: usize) -> Outcome {
        let Snapshot { name, expected, .. } = &self.kept[index];
        let expected = expected.clone();
        change(self.site, "POST volumes", json!({ "name": "clone", "from_snapshot": name }))?;
        self.kept[index].expected = self.check_clone(expected)?;
        if !std::mem::replace(&mut self.kept[index].is_checked, true) {
            CHECKED.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Gives what it held, which a snapshot must hold ever after. Then it is written to, which must show nowhere else.
    fn check_clone(&mut self, expected: Vec<Expected>) -> Result<Vec<Expected>, Box<dyn std::error::Error>> {
        change(self.site, "POST exports", json!({ "name": "clone", "volumes": ["clone"], "hosts": "any" }))?;
        let mut clone = Blocks::new(self.site.url("tcp", "clone"), expected);
        clone.audit_and_leave()?;
        clone.expected().iter_mut().for_each(|cell| _ = cell.settle());
        let found = clone.expected().to_vec();
        (0..10).try_for_each(|_| clone.work())?;
        self.verified += 1;
        Ok(found)
    }

    fn expect_no_orphan(&self) -> Outcome {
        let names = |directory: &str| {
            let entries = fs::read_dir(self.site.path(&format!("{POOL_PATH}/rocewell-pool/{directory}")));
            sorted(entries.unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()))
        };
        let found = ["volumes", "snapshots", "drafts"].map(names);
        let kept = sorted(self.kept.iter().map(|snapshot| snapshot.name.clone()));
        if found == [vec!["source".into()], kept, vec![]] { Ok(()) } else { Err(format!("{found:?}").into()) }
    }
}

impl Client for Snapshots<'_> {
    fn work(&mut self) -> Outcome {
        self.recover()?;
        (0..20).try_for_each(|_| self.source.work())?;
        match self.has_taken.then(|| fastrand::u8(0..8)) {
            Some(0) => self.check_snapshot(fastrand::usize(..self.kept.len())),
            Some(1) if self.kept[0].is_checked => {
                self.is_rolling_back = true;
                self.recover()?;
                self.source.audit_and_leave()
            }
            Some(2) => {
                let body = json!({ "name": "clone", "from_volume": "source" });
                let (expected, outcome) = self.capture("POST volumes", body);
                outcome?;
                self.check_clone(expected).map(drop)
            }
            _ => {
                self.take()?;
                (0..20).try_for_each(|_| self.source.work())?;
                self.check_snapshot(self.kept.len() - 1)
            }
        }
    }

    fn audit_and_leave(&mut self) -> Outcome {
        self.recover()?;
        if self.has_taken {
            for index in 0..self.kept.len() {
                self.check_snapshot(index)?;
                self.recover()?;
            }
            self.has_taken = false;
        }
        self.source.audit_and_leave()?;
        self.expect_no_orphan()
    }

    fn expected(&mut self) -> &mut [Expected] {
        self.source.expected()
    }

    fn verified(&self) -> u64 {
        self.verified
    }
}

fn allow(snapshot: &mut [Expected], source: &[Expected]) {
    snapshot.iter_mut().zip(source).for_each(|(cell, now)| cell.allow(now));
}

fn sorted(names: impl Iterator<Item = String>) -> Vec<String> {
    let mut names = Vec::from_iter(names);
    names.sort();
    names
}

/// What a fault explains is an error. Any other refusal but a 404 fails the test.
fn ask(site: &Site, request: &str, body: Value) -> Result<(u16, Value), Box<dyn std::error::Error>> {
    let (status, answer) = site.try_send(request, &body).ok_or("no answer")?;
    let may_pass = ["unavailable", "busy", "offline", "in_use"].iter().any(|code| answer["code"] == *code);
    if status == 202 || may_pass {
        return Err(format!("{request}: {status} {answer}").into());
    }
    assert!(matches!(status, 200..300 | 404), "{request} {body}: {status} {answer}");
    Ok((status, answer))
}

fn change(site: &Site, request: &str, body: Value) -> Outcome {
    IS_CHANGING.store(request != "POST exports", Ordering::Relaxed);
    let outcome = ask(site, request, body);
    IS_CHANGING.store(false, Ordering::Relaxed);
    let (status, answer) = outcome?;
    assert_ne!(status, 404, "{request}: {answer}");
    Ok(())
}

fn remove(site: &Site, route: &str) -> Outcome {
    ask(site, &format!("DELETE {route}"), NONE).map(drop)
}
