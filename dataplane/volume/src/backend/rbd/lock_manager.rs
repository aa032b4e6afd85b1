//! The thread that takes, keeps and gives up one image's lock.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use rocewell_engine::Time;

use super::client::ImageHandle;
use super::error::BLOCKLISTED;
use super::fence::Fence;
use super::heartbeat::{Heartbeat, HeartbeatMonitor, PERIOD};
use super::reservation::ReservationRecord;
use super::rollback::{self, RollbackDriver, RollbackQueue};
use super::unconfirmed::UnconfirmedResults;
use super::{LockPolicy, Rbd, RbdError};
use crate::backend::locked;

/// Between checks of whether the last request has left.
const LEAVING_POLL: Duration = Duration::from_millis(10);
/// After a long pause, of ours or of Ceph's, the cores get this long to refuse what hosts sent meanwhile.
const RECOVERY: Duration = Duration::from_secs(1);
/// For how long a sign of the cores' progress counts. One comes every second.
const PROGRESS_VALIDITY: Duration = Duration::from_secs(3);
/// More than any config allows. It keeps a damaged heartbeat from overflowing a time.
const LEASE_MAX: Duration = Duration::from_secs(86_400);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// It has yet to see who has the lock, or has taken that and waits out the last owner's lease, or for its
    /// reservation to be enforced.
    #[default]
    Undecided,
    /// Also while it has the lock for a rollback.
    Standby,
    Owner,
    /// It takes no new request, and keeps the lock until those under way are complete.
    Leaving,
    /// For good. What hosts sent before this must never reach the volume's successor.
    Lost,
}

/// What a gateway knows of an image's exclusive lock.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LockState {
    pub role: Role,
    /// Who has the lock, if anybody does.
    pub holder: Option<String>,
    /// Why it is lost, or why the latest check failed.
    pub trouble: Option<String>,
    /// The cluster has not answered for the takeover time, so the rest may be out of date.
    pub is_stalled: bool,
    /// It has been out of touch, and the image may have grown meanwhile.
    pub is_size_stale: bool,
}

struct SharedState {
    policy: Option<LockPolicy>,
    is_handing_over: bool,
    is_stopped: bool,
    lock_state: LockState,
    /// When the lock manager's present round of calls began.
    round_began: Option<Instant>,
    /// When every core was last known to make progress.
    progress_at: Instant,
    /// When the size was last known to be right, by [`Time::since_boot`].
    sized_at: Time,
}

impl SharedState {
    fn is_size_stale(&self) -> bool {
        self.policy.as_ref().is_some_and(|it| Time::since_boot() - self.sized_at >= it.takeover)
    }
}

pub(super) struct OpenImage {
    pub image: ImageHandle,
    /// Such a volume needs no lock, so any number of gateways serve it.
    pub read_only: bool,
    pub fence: Arc<Fence>,
    pub unconfirmed: Arc<UnconfirmedResults>,
    pub rollback: RollbackQueue,
    pub reservation: ReservationRecord,
    size: AtomicU64,
    /// The errno with which a request found the image to be ours no longer.
    refusal: AtomicI32,
    state: Mutex<SharedState>,
}

impl Rbd {
    /// Until this is first called, the volume is a standby that takes nothing over.
    pub fn set_policy(&self, policy: LockPolicy) {
        if locked(&self.shared.state).policy.replace(policy.clone()) != Some(policy) {
            self.shared.unconfirmed.wake_manager();
        }
    }

    /// Call it every second in which all cores make progress. Without that, the heartbeat stops.
    pub fn report_progress(&self) {
        locked(&self.shared.state).progress_at = Instant::now();
    }

    /// Lets another gateway have the image. If none takes it in the takeover time, this one does again.
    pub fn hand_over(&self) {
        locked(&self.shared.state).is_handing_over = true;
        self.shared.unconfirmed.wake_manager();
    }

    pub fn lock_state(&self) -> LockState {
        self.shared.lock_state()
    }
}

impl Drop for Rbd {
    fn drop(&mut self) {
        locked(&self.shared.state).is_stopped = true;
        self.shared.unconfirmed.wake_manager();
    }
}

impl OpenImage {
    /// Otherwise a hung gateway would keep an image, or take one, that it cannot serve.
    fn has_progress(&self) -> bool {
        locked(&self.state).progress_at.elapsed() < PROGRESS_VALIDITY
    }

    /// For a core, so it takes no lock.
    pub fn report_refusal(&self, errno: i32) {
        self.refusal.store(errno, SeqCst);
        self.fence.close();
        self.unconfirmed.wake_manager();
    }

    pub fn size(&self) -> u64 {
        self.size.load(SeqCst)
    }

    fn lock_state(&self) -> LockState {
        let state = locked(&self.state);
        // Not left to the lock manager, which may be stuck in a call.
        if let Err(error) = self.refusal() {
            return LockState { role: Role::Lost, trouble: Some(error.to_string()), ..LockState::default() };
        }
        let waits = state.round_began.zip(state.policy.as_ref());
        let is_stalled = waits.is_some_and(|(since, policy)| since.elapsed() >= policy.takeover);
        LockState { is_stalled, is_size_stale: state.is_size_stale(), ..state.lock_state.clone() }
    }

    fn refusal(&self) -> Result<(), RbdError> {
        match self.refusal.load(SeqCst) {
            0 => Ok(()),
            BLOCKLISTED => Err(RbdError::Fenced),
            _ => Err(RbdError::LockBroken),
        }
    }
}

/// `on_change` is called, on the lock manager's thread, when the lock state or the size has changed.
pub(super) fn start(
    image: ImageHandle,
    size: u64,
    read_only: bool,
    on_change: impl FnMut() + Send + 'static,
) -> Result<Arc<OpenImage>, RbdError> {
    let state = SharedState {
        policy: None,
        is_handing_over: false,
        is_stopped: false,
        lock_state: LockState::default(),
        round_began: None,
        progress_at: Instant::now(),
        sized_at: Time::since_boot(),
    };
    let shared = Arc::new(OpenImage {
        image,
        read_only,
        rollback: RollbackQueue::default(),
        reservation: ReservationRecord::default(),
        fence: Arc::default(),
        unconfirmed: Arc::new(UnconfirmedResults::new()),
        size: size.into(),
        refusal: 0.into(),
        state: state.into(),
    });
    let manager = LockManager {
        shared: shared.clone(),
        role: Role::Undecided,
        holder: None,
        address: String::new(),
        beats: 0,
        monitor: HeartbeatMonitor::default(),
        last_call: Instant::now(),
        last_round: Time::since_boot(),
        is_handing_over: false,
        holds_off_until: Instant::now(),
        serves_from: Instant::now(),
        awaits_old_lease: false,
        rollback: RollbackDriver::default(),
        awaits_rollback: false,
        awaits_reservation: false,
    };
    let thread = thread::Builder::new().name("rbd-keeper".into()).spawn(move || manager.run(on_change));
    _ = shared.unconfirmed.manager.set(thread.map_err(RbdError::Thread)?.thread().clone());
    Ok(shared)
}

struct LockManager {
    shared: Arc<OpenImage>,
    role: Role,
    holder: Option<String>,
    /// Our client's, once it has had the lock.
    address: String,
    beats: u64,
    monitor: HeartbeatMonitor,
    /// The latest heartbeat, or check of the owner's.
    last_call: Instant,
    /// By [`Time::since_boot`].
    last_round: Time,
    is_handing_over: bool,
    holds_off_until: Instant,
    /// The end of the last owner's lease, and whether the latest round came before that.
    serves_from: Instant,
    awaits_old_lease: bool,
    rollback: RollbackDriver,
    awaits_rollback: bool,
    /// Until the cores enforce the one that the last owner left.
    awaits_reservation: bool,
}

impl LockManager {
    fn run(mut self, mut on_change: impl FnMut()) {
        while self.role != Role::Lost {
            let (began, size) = (Time::since_boot(), self.shared.size());
            let (policy, is_stopped) = {
                let mut state = locked(&self.shared.state);
                state.round_began = Some(Instant::now());
                self.is_handing_over |= std::mem::take(&mut state.is_handing_over);
                let wants_lock = !state.is_stopped && !self.is_handing_over;
                let narrowed =
                    |all: LockPolicy| LockPolicy { wants_lock: all.wants_lock && wants_lock, ..all };
                (state.policy.clone().map(narrowed), state.is_stopped)
            };
            if is_stopped && !self.has_lock() {
                return;
            }
            let outcome =
                policy.map_or(Ok(()), |policy| self.round(&policy).and_then(|()| self.confirm_size(began)));
            self.is_handing_over &= self.has_lock();
            self.last_round = began;
            if outcome.as_ref().is_err_and(|error| self.is_fatal(error)) {
                self.shared.fence.close();
                self.shared.unconfirmed.close();
                (self.role, self.holder) = (Role::Lost, None);
            }
            let before = self.shared.lock_state();
            let trouble = outcome.err().map(|error| error.to_string()).or_else(|| self.rollback.trouble());
            let role = match self.has_lock() {
                true if self.awaits_old_lease => Role::Undecided,
                true if self.awaits_rollback => Role::Standby,
                true if self.awaits_reservation => Role::Undecided,
                _ => self.role,
            };
            let lock_state = LockState { role, holder: self.holder.clone(), trouble, ..LockState::default() };
            let has_changed = lock_state != before || size != self.shared.size() || self.role == Role::Lost;
            let mut state = locked(&self.shared.state);
            (state.lock_state, state.round_began) = (lock_state, None);
            drop(state);
            if has_changed || self.has_lock() && self.awaits_reservation {
                on_change();
            }
            thread::park_timeout(if role == Role::Leaving { LEAVING_POLL } else { PERIOD });
        }
    }

    fn has_lock(&self) -> bool {
        matches!(self.role, Role::Owner | Role::Leaving)
    }

    /// An owner that cannot tell whether it has the lock starts afresh. So does any whose image or lock has gone.
    fn is_fatal(&self, error: &RbdError) -> bool {
        self.has_lock()
            || matches!(error, RbdError::Fenced | RbdError::LockBroken | RbdError::Shrunk)
            || matches!(error.errno(), Some(libc::ENOENT | libc::EINVAL))
    }

    fn round(&mut self, policy: &LockPolicy) -> Result<(), RbdError> {
        self.shared.refusal()?;
        self.follow_size()?;
        match self.role {
            _ if self.shared.read_only => {
                // No rollback begins while this gateway has the image open.
                if self.role != Role::Owner
                    && policy.wants_lock
                    && rollback::is_unfinished(&self.shared.image)?
                {
                    self.role = Role::Standby;
                    return Err(RbdError::RollingBack);
                }
                self.shared.fence.lease_until(Time::NEVER);
                self.admit(policy.wants_lock);
            }
            Role::Owner | Role::Leaving => self.hold_lock(policy)?,
            _ if self.shared.has_progress() => self.stand_by(policy)?,
            _ => {}
        }
        Ok(())
    }

    fn follow_size(&self) -> Result<(), RbdError> {
        let size = self.shared.image.size()?;
        if self.shared.size.fetch_max(size, SeqCst) > size { Err(RbdError::Shrunk) } else { Ok(()) }
    }

    /// librbd hears of a resize at once while it is in touch with the cluster, but only some time after it is back.
    fn confirm_size(&self, at: Time) -> Result<(), RbdError> {
        let is_stale = locked(&self.shared.state).is_size_stale();
        if !is_stale || self.shared.image.stored_size()? <= self.shared.size() {
            locked(&self.shared.state).sized_at = at;
        }
        Ok(())
    }

    fn admit(&mut self, wants_lock: bool) {
        self.role = if wants_lock {
            self.shared.fence.open();
            Role::Owner
        } else if self.shared.fence.close() {
            Role::Standby
        } else {
            Role::Leaving
        };
    }

    fn hold_lock(&mut self, policy: &LockPolicy) -> Result<(), RbdError> {
        let shared = self.shared.clone();
        self.awaits_old_lease = Instant::now() < self.serves_from;
        self.awaits_rollback = !self.awaits_old_lease && self.rollback.advance(&shared, policy.wants_lock)?;
        self.awaits_reservation = policy.wants_lock && !shared.reservation.is_enforced();
        let is_free = !self.awaits_old_lease && !self.awaits_rollback;
        if is_free && !policy.wants_lock && shared.fence.close() {
            self.confirm_lock()?;
            let last =
                Heartbeat { address: &self.address, count: 0, lease: policy.takeover, label: &policy.label };
            shared.image.beat(&last.text())?;
            shared.image.release()?;
            if self.is_handing_over {
                self.holds_off_until = Instant::now() + policy.takeover;
            }
            (self.role, self.holder) = (Role::Standby, None);
            return Ok(());
        }
        let (unconfirmed, is_due) = (shared.unconfirmed.take(), self.last_call.elapsed() >= PERIOD / 2);
        if is_due || !unconfirmed.is_empty() {
            let confirmed = self.confirm_lock();
            unconfirmed.into_iter().for_each(|result| result.resolve(confirmed.is_ok()));
            confirmed?;
        }
        if is_due && shared.has_progress() {
            self.beat(policy)?;
        }
        if !policy.wants_lock {
            self.role = Role::Leaving;
        } else if is_free && !self.awaits_reservation {
            self.admit(true);
        }
        Ok(())
    }

    fn confirm_lock(&self) -> Result<(), RbdError> {
        let holder = self.shared.image.holder()?;
        if holder.as_ref() == Some(&self.address) { Ok(()) } else { Err(RbdError::LockBroken) }
    }

    fn beat(&mut self, LockPolicy { label, takeover, .. }: &LockPolicy) -> Result<(), RbdError> {
        let began = Time::since_boot();
        (self.beats, self.last_call, self.holder) = (self.beats + 1, Instant::now(), Some(label.clone()));
        let heartbeat = Heartbeat { address: &self.address, count: self.beats, lease: *takeover, label };
        self.shared.image.beat(&heartbeat.text())?;
        self.shared.fence.lease_until(began + *takeover);
        Ok(())
    }

    fn stand_by(&mut self, policy: &LockPolicy) -> Result<(), RbdError> {
        let shared = self.shared.clone();
        (self.role, self.holder) = (Role::Standby, None);
        let holder = shared.image.holder()?;
        let is_vacant = holder.as_ref().map_or(Ok(true), |holder| self.is_dead(holder, policy.takeover))?;
        if Time::since_boot() - self.last_round >= policy.takeover {
            self.holds_off_until = self.holds_off_until.max(Instant::now() + RECOVERY);
        }
        let wants_lock = policy.wants_lock || shared.rollback.is_waiting();
        if !is_vacant || !wants_lock || Instant::now() < self.holds_off_until {
            return Ok(());
        }
        if let Some(holder) = holder {
            // First, as Ceph 16 keeps the first expiry that it is given.
            if Heartbeat::parse(&shared.image.heartbeat()?).is_some_and(|last| last.address == holder) {
                shared.image.client.blocklist(&holder)?;
            }
            shared.image.evict(&holder)?;
            // Asking a live holder for the lock could get it, so one that has just come is looked at first.
            if shared.image.holder()?.is_some() {
                return Ok(());
            }
        }
        if shared.image.acquire()? { self.become_owner(policy) } else { Ok(()) }
    }

    fn become_owner(&mut self, policy: &LockPolicy) -> Result<(), RbdError> {
        let shared = self.shared.clone();
        self.role = Role::Owner;
        // If that is another's, it has fenced us already, and what follows fails.
        self.address = shared.image.holder()?.ok_or(RbdError::LockBroken)?;
        // The last owner did not let go. Whoever broke its lock may not have blocklisted it, or not for long.
        if let Some(last) = self.unfinished(&shared.image.heartbeat()?) {
            shared.image.client.blocklist(last.address)?;
        }
        shared.image.client.learn_latest_map()?;
        // Only now is its heartbeat final. It may have beaten again since we gave it up.
        let text = shared.image.heartbeat()?;
        let lease = self.unfinished(&text).map_or(Duration::ZERO, |last| last.lease);
        self.serves_from = Instant::now() + self.monitor.remainder(&text, lease.min(LEASE_MAX));
        self.beat(policy)?;
        // Until that heartbeat we passed for another kind of client, whose blocklisting may have ended.
        self.confirm_lock()?;
        self.follow_size()?;
        shared.reservation.take_over(&shared.image)?;
        self.rollback.take_over(&shared.image)?;
        self.hold_lock(policy)
    }

    fn unfinished<'a>(&self, heartbeat: &'a str) -> Option<Heartbeat<'a>> {
        Heartbeat::parse(heartbeat).filter(|last| last.count != 0 && last.address != self.address)
    }

    /// A client that is no gateway, such as a virtual machine, keeps the image for as long as Ceph hears from it.
    fn is_dead(&mut self, holder: &str, takeover: Duration) -> Result<bool, RbdError> {
        let (image, text) = (&self.shared.image, self.shared.image.heartbeat()?);
        let elapsed = std::mem::replace(&mut self.last_call, Instant::now()).elapsed();
        let Some(heartbeat) = Heartbeat::parse(&text).filter(|heartbeat| heartbeat.address == holder) else {
            self.holder = Some(format!("the Ceph client at {holder}"));
            return image.has_forgotten(holder);
        };
        self.holder = Some(heartbeat.label.replace(char::is_control, " "));
        Ok(self.monitor.check(&text, elapsed) >= takeover.max(heartbeat.lease))
    }
}
