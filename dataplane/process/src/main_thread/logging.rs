//! What the main thread logs about hosts and cores.

use log::Level;
use rocewell_boundary::{ConnectionView, Poison, Protocol};
use rocewell_core::CloseReason;
use rocewell_engine::progress::EngineCounter;
use rocewell_engine::{Scope, StatsRegion};

/// An admin queue, or a direct session's first core, stands for its host. The many others are detail.
fn routine_level(view: &ConnectionView) -> Level {
    let first = u16::from(view.protocol == Protocol::Direct);
    if view.queue == Some(first) && view.host.is_some() { Level::Info } else { Level::Debug }
}

/// A macro, so that each use is a statement with its own allowance in the log.
macro_rules! about {
    ($view:expr, $level:expr, $message:literal $(, $key:ident = $value:expr)?) => {
        log::log!(
            $level,
            connection = $view.id.0,
            listener = $view.listener,
            peer:% = $view.peer,
            host = $view.host.as_deref().unwrap_or_default(),
            subsystem = $view.subsystem.as_deref().unwrap_or_default()
            $(, $key:% = $value)?;
            $message
        )
    };
}

pub fn connected(view: &ConnectionView) {
    match routine_level(view) {
        Level::Info => about!(view, Level::Info, "host connected"),
        level => about!(view, level, "queue connected", queue = view.queue.unwrap_or_default()),
    }
}

pub fn closed(view: &ConnectionView, reason: CloseReason) {
    use CloseReason::{
        AccessRevoked, ControllerGone, ControllerReset, HostLeft, Idle, Inaccessible, ListenerGone,
        SessionEnded, Stopping, Superseded, TlsChanged,
    };
    match reason {
        HostLeft | ControllerReset | ControllerGone | AccessRevoked | ListenerGone | SessionEnded | Idle
        | Stopping | TlsChanged | Superseded | Inaccessible => match routine_level(view) {
            Level::Info => about!(view, Level::Info, "host disconnected", reason = reason),
            level => about!(view, level, "connection closed", reason = reason),
        },
        _ => about!(view, Level::Warn, "connection failed", reason = reason),
    }
}

pub fn poisoned(view: &ConnectionView) {
    if let Some(Poison { cause, attempts: 1 }) = &view.status.poison {
        about!(view, Level::Error, "a connection's teardown failed, and will be tried again", reason = cause);
    }
}

pub fn summarise_cores(stats_region: &StatsRegion) {
    for group in stats_region.groups() {
        let Scope::Core(cpu) = group.scope else { continue };
        let get = |counter: EngineCounter| stats_region.get(group.slot, counter).unwrap_or_default();
        log::info!(
            cpu,
            hits = get(EngineCounter::Hits),
            misses = get(EngineCounter::Misses),
            operations = get(EngineCounter::Operations),
            sleeps = get(EngineCounter::Sleeps),
            busy_seconds = (get(EngineCounter::BusyNanoseconds) / 1000) as f64 / 1e6;
            "core summary"
        );
    }
}
