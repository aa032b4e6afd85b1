//! The process's start, and its one loop.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rocewell_boundary::{Channel, ChannelError, Command, Event, Requester, ToChild, ToSupervisor};
use rocewell_config::LISTENERS_MAX;
use rocewell_objects::slots::Slots;
use rocewell_objects::{Server, blocking};
use tokio::net::TcpListener;
use tokio::sync::{Notify, mpsc};
use tokio::time::{MissedTickBehavior, interval};

use crate::api;
use crate::buckets::BucketTasks;
use crate::handle::{Call, Handle};
use crate::https::Https;
use crate::inheritance::{ADMIN, CONFIG, CONSENT, read_config};
use crate::link::Link;
use crate::listeners::{Acceptors, S3, direct};
use crate::model::appliance::{Accepted, Appliance, ApplianceError};
use crate::model::secrets;
use crate::model::state::{State, StateError};
use crate::pools::PoolTasks;
use crate::telemetry::HttpsAgent;

/// How long to wait for the supervisor. Then control exits, which makes the supervisor begin again.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(60);
const EVENTS_A_BATCH: usize = 256;

type Received<T> = Result<(T, Vec<OwnedFd>), ChannelError>;

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error(transparent)]
    Appliance(#[from] ApplianceError),
    #[error(transparent)]
    Tokens(#[from] StateError),
    #[error("the link to the dataplane closed, and no other came")]
    Unlinked,
    #[error(transparent)]
    Channel(#[from] ChannelError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Runs control until the supervisor says stop, or is gone.
pub fn run(supervisor: UnixStream, https: HttpsAgent) -> Result<(), ControlError> {
    let mut supervisor = Channel::new(supervisor);
    let mut kept = BTreeMap::new();
    let settings = loop {
        match supervisor.receive_within(SUPERVISOR_TIMEOUT) {
            Ok((ToChild::Kept { name }, mut fds)) => kept.extend(fds.pop().map(|fd| (name, fd))),
            Ok((ToChild::Start(settings), _)) => break settings,
            Ok((ToChild::Link | ToChild::Reload | ToChild::Restart(_) | ToChild::LogLevel(_), _)) => {}
            Ok((ToChild::Stop, _)) | Err(ChannelError::Closed) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    };
    let config = read_config(kept.remove(CONFIG).ok_or(ApplianceError::NoDescriptor(CONFIG))?)?;
    let is_forced = kept.remove(CONSENT).is_some();
    let submitted = Arc::new(Notify::new());
    let waker = submitted.clone();
    let requester = Arc::new(Requester::new(move || waker.notify_one()));
    let appliance = Appliance::restore(config, settings.cores, is_forced, requester)?;
    if is_forced {
        supervisor.send(&ToSupervisor::Forget { name: CONSENT.into() }, Vec::new())?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    match runtime
        .block_on(async { Process::start(appliance, supervisor, kept)?.run(&submitted, https).await })
    {
        Err(ControlError::Channel(ChannelError::Closed)) => Ok(()),
        outcome => outcome,
    }
}

struct Process {
    appliance: Appliance,
    supervisor: Link<ToSupervisor, ToChild>,
    dataplane: Option<Link<Command, Event>>,
    unlinked_since: Instant,
    handle: Handle,
    calls: mpsc::Receiver<Call>,
    accepted: mpsc::Receiver<Accepted>,
    acceptors: Acceptors,
    session_slots: Slots,
    bucket_tasks: BucketTasks,
    pool_tasks: PoolTasks,
    reloader: api::Reloader,
}

impl Process {
    fn start(
        mut appliance: Appliance,
        supervisor: Channel<ToSupervisor, ToChild>,
        mut kept: BTreeMap<String, OwnedFd>,
    ) -> Result<Self, ControlError> {
        let (handle, calls) = Handle::new(appliance.events.clone());
        // Each acceptor reserves room before it waits for a host.
        let (acceptor, accepted) = mpsc::channel(LISTENERS_MAX + 1);
        let admin = kept.remove(ADMIN).ok_or(ApplianceError::NoDescriptor(ADMIN))?;
        appliance.certificates.follow(&appliance.config, true);
        let https = Https::start(appliance.certificates.clone(), appliance.events.clone())?;
        let reloader = api::spawn(TcpListener::from_std(admin.into())?, &appliance.config, &https, &handle)?;
        tokio::spawn(api::resume(handle.clone()));
        tokio::spawn(watch_state(appliance.config.state_dir.clone(), handle.clone()));
        tokio::spawn(watch_key_files(handle.clone()));
        let server = Server::start(appliance.objects.catalog.clone(), appliance.objects.transfers.clone())?;
        appliance.objects.budget = Some(server.budget().clone());
        api::start_access_log(&appliance.config.state_dir, appliance.objects.requests.clone())?;
        let acceptors = Acceptors::new(handle.clone(), acceptor, S3 { server, https }, kept);
        let supervisor = Link::new(supervisor)?;
        Ok(Self {
            appliance,
            supervisor,
            dataplane: None,
            unlinked_since: Instant::now(),
            bucket_tasks: BucketTasks::new(handle.clone()),
            pool_tasks: PoolTasks::new(handle.clone()),
            handle,
            calls,
            accepted,
            acceptors,
            session_slots: Slots::new(direct::SESSIONS_MAX),
            reloader,
        })
    }

    /// `submitted` is notified when the requester has commands.
    async fn run(mut self, submitted: &Notify, https: HttpsAgent) -> Result<(), ControlError> {
        let mut telemetry = api::TelemetryExport::new(self.handle.clone(), https);
        telemetry.follow(&self.appliance.file);
        self.pool_tasks.follow(&mut self.appliance);
        let mut ticks = interval(Duration::from_secs(1));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let outcome = tokio::select! {
                received = self.supervisor.receive() => match received? {
                    (ToChild::Link, descriptors) => self.link(descriptors),
                    (ToChild::Reload, _) => {
                        tokio::spawn(self.reloader.clone().reload(false));
                        Ok(())
                    }
                    (ToChild::Restart(restart), _) => {
                        self.appliance.events.restart(restart);
                        Ok(())
                    }
                    (ToChild::Stop, _) => {
                        self.appliance.save_identified();
                        self.appliance.rewrite_state(State::is_lost(&self.appliance.config.state_dir));
                        return Ok(());
                    }
                    (ToChild::Kept { .. } | ToChild::Start(_) | ToChild::LogLevel(_), _) => Ok(()),
                },
                received = receive_if_linked(&mut self.dataplane) => self.handle_events(received),
                Some(accepted) = self.accepted.recv(), if self.appliance.can_adopt() => {
                    self.appliance.adopt(accepted);
                    Ok(())
                }
                Some(call) = self.calls.recv() => {
                    call(&mut self.appliance);
                    Ok(())
                }
                () = submitted.notified() => Ok(()),
                _ = ticks.tick() => self.tick(),
            };
            self.bucket_tasks.follow(&mut self.appliance);
            self.pool_tasks.follow(&mut self.appliance);
            self.acceptors.follow(&mut self.appliance);
            telemetry.follow(&self.appliance.file);
            for session in self.appliance.sessions.new.drain(..) {
                direct::spawn(session, &self.session_slots, self.handle.clone());
            }
            match outcome.and_then(|()| self.command_dataplane()) {
                Err(ControlError::Channel(ChannelError::Closed)) => self.unlink(),
                other => other?,
            }
            for (message, descriptors) in self.appliance.to_supervisor.drain(..) {
                self.supervisor.channel.send(&message, descriptors)?;
            }
            // A dataplane that never pauses must not starve the other tasks.
            tokio::task::yield_now().await;
        }
    }

    fn link(&mut self, mut descriptors: Vec<OwnedFd>) -> Result<(), ControlError> {
        self.unlink();
        let stream = descriptors.pop().ok_or(ApplianceError::NoDescriptor("the link to the dataplane"))?;
        self.dataplane = Some(Link::new(Channel::new(stream))?);
        Ok(())
    }

    fn unlink(&mut self) {
        (self.dataplane, self.unlinked_since) = (None, Instant::now());
        // The sessions that are handed back must not wait for their earlier tasks to end.
        self.session_slots = Slots::new(direct::SESSIONS_MAX);
        self.appliance.unlink();
    }

    fn tick(&mut self) -> Result<(), ControlError> {
        self.appliance.tick();
        if self.dataplane.is_none() && self.unlinked_since.elapsed() > SUPERVISOR_TIMEOUT {
            return Err(ControlError::Unlinked);
        }
        Ok(())
    }

    fn handle_events(&mut self, first: Received<Event>) -> Result<(), ControlError> {
        let more = std::iter::from_fn(|| self.dataplane.as_mut()?.channel.receive().transpose());
        for received in [first].into_iter().chain(more).take(EVENTS_A_BATCH) {
            let (event, descriptors) = received?;
            self.appliance.handle(event, descriptors)?;
        }
        Ok(())
    }

    fn command_dataplane(&mut self) -> Result<(), ControlError> {
        let Some(link) = &mut self.dataplane else { return Ok(()) };
        for (command, descriptors) in self.appliance.take_commands() {
            link.channel.send(&command, descriptors)?;
        }
        Ok(())
    }
}

async fn watch_state(directory: PathBuf, appliance: Handle) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let directory = directory.clone();
        if let Ok(answer) = blocking::spawn(move || State::is_lost(&directory))
            && let Ok(is_lost) = answer.await
        {
            appliance.call(move |appliance| appliance.rewrite_state(is_lost)).await;
        }
    }
}

async fn watch_key_files(appliance: Handle) {
    loop {
        tokio::time::sleep(Duration::from_secs(2)).await;
        let (hosts, keys) = appliance.call(|it| (it.file.hosts.clone(), it.file.access_keys.clone())).await;
        if let Ok(answer) = blocking::spawn(move || secrets::faults(hosts, keys))
            && let Ok(faults) = answer.await
        {
            appliance.call(|appliance| appliance.key_faults = faults).await;
        }
    }
}

async fn receive_if_linked(link: &mut Option<Link<Command, Event>>) -> Received<Event> {
    match link {
        Some(link) => link.receive().await,
        None => std::future::pending().await,
    }
}
