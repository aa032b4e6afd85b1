//! The service manager: readiness, the watchdog and the descriptor store (sd_notify(3), sd_listen_fds(3)).
//! Without one, all of this does nothing.
//!
//! The `sd-notify` crate reaches no abstract socket, and has no time-out, so a stuck manager would stop the supervisor.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use rocewell_boundary::RAM_PREFIX;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use super::handover::FORMAT;

const FIRST_PASSED: RawFd = 3;
const NAME_PREFIX: &str = "rocewell-";
const NAME_BYTES_MAX: usize = 255;
/// systemd passes all the names in one variable, and could not start the service if that had over 128 KiB.
const NAMES_BYTES_MAX: usize = 124 << 10;
/// The rest is kept for RAM volumes, which have no other copy.
const OTHER_NAMES_BYTES_MAX: usize = 92 << 10;
const SEND_TIMEOUT: Duration = Duration::from_secs(5);
/// So that the time-out starts when feeding stops, and the supervisor gets to restart a hung dataplane first.
const FEED_INTERVAL_MAX: Duration = Duration::from_secs(1);

pub fn notify(state: &str) {
    if let Err(error) = send(state, &[]) {
        log::warn!("cannot tell systemd {state:?}: {error}");
    }
}

/// Has systemd hold a descriptor for the service's next start, beside those that it has been `offered`.
pub fn store<'a>(name: &str, descriptor: BorrowedFd<'_>, offered: impl Iterator<Item = &'a String>) {
    if std::env::var_os("NOTIFY_SOCKET").is_none() {
        return;
    }
    let stored = encode_name(name);
    let sent = match stored.len() {
        _ if !has_room(name, offered) => Err(io::Error::other("too many volumes have long names")),
        ..=NAME_BYTES_MAX => send(&format!("FDSTORE=1\nFDPOLL=0\nFDNAME={stored}"), &[descriptor]),
        _ => Err(io::Error::other("its name is too long")),
    };
    if let Err(error) = sent {
        log::error!("{name} will not outlive a restart by systemd: {error}");
    }
}

/// It goes by the most that can have been stored, which a supervisor also knows after `rocewell restart`.
fn has_room<'a>(name: &str, offered: impl Iterator<Item = &'a String>) -> bool {
    // With the format, an escaped colon and a separator.
    let cost = |name: &str| NAME_PREFIX.len() + name.len() + 5;
    let (mut ram, mut others) = (0, 0);
    for each in offered {
        *if each.starts_with(RAM_PREFIX) { &mut ram } else { &mut others } += cost(each);
    }
    (name.starts_with(RAM_PREFIX) || others + cost(name) <= OTHER_NAMES_BYTES_MAX)
        && ram + others.min(OTHER_NAMES_BYTES_MAX) + cost(name) <= NAMES_BYTES_MAX
}

pub fn discard(name: &str) {
    notify(&format!("FDSTOREREMOVE=1\nFDNAME={}", encode_name(name)));
}

fn send(state: &str, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let Some(path) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(SEND_TIMEOUT))?;
    socket.connect_addr(&match path.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(&path)?,
    })?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    sendmsg(&socket, &[IoSlice::new(state.as_bytes())], &mut ancillary, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// The numbers and stored names of the descriptors that this process was started with.
pub fn passed_descriptors() -> Vec<(RawFd, String)> {
    let is_ours = number("LISTEN_PID") == Some(std::process::id().into());
    let count = number("LISTEN_FDS").filter(|_| is_ours).unwrap_or(0);
    let names = std::env::var("LISTEN_FDNAMES").unwrap_or_default();
    (FIRST_PASSED..).zip(names.split(':').map(str::to_owned)).take(count as usize).collect()
}

fn number(variable: &str) -> Option<u64> {
    std::env::var(variable).ok()?.parse().ok()
}

/// A stored name is printable ASCII without a colon.
fn encode_name(name: &str) -> String {
    let escape = |byte: u8| match byte {
        b'-' | b'.' | b'_' | b'0'..=b'9' | b'A'..=b'Z' | b'a'..=b'z' => char::from(byte).to_string(),
        _ => format!("%{byte:02x}"),
    };
    format!("{NAME_PREFIX}{FORMAT}.{}", String::from_iter(name.bytes().map(escape)))
}

/// The format and the name. `None` for a descriptor that no version of ours has stored.
pub fn decode_name(stored: &str) -> Option<(u32, String)> {
    let (format, escaped) = stored.strip_prefix(NAME_PREFIX)?.split_once('.')?;
    let mut parts = escaped.split('%');
    let mut name = Vec::from(parts.next()?);
    for part in parts {
        let (digits, plain) = part.split_at_checked(2)?;
        name.push(u8::from_str_radix(digits, 16).ok()?);
        name.extend(plain.bytes());
    }
    Some((format.parse().ok()?, String::from_utf8(name).ok()?))
}

pub struct Watchdog {
    interval: Duration,
    due: Instant,
}

impl Watchdog {
    pub fn new() -> Option<Self> {
        let is_ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
        let timeout = number("WATCHDOG_USEC").filter(|&micros| is_ours && micros != 0)?;
        let interval = FEED_INTERVAL_MAX.min(Duration::from_micros(timeout) / 4);
        Some(Self { interval, due: Instant::now() })
    }

    /// Returns when to call it again.
    pub fn feed(&mut self) -> Instant {
        if Instant::now() >= self.due {
            notify("WATCHDOG=1");
            self.due = Instant::now() + self.interval;
        }
        self.due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_names_fit_in_a_variable_and_files_leave_room_for_ram() {
        let (mut offered, mut stored) = (Vec::new(), Vec::new());
        for name in
            ["file:", RAM_PREFIX].iter().flat_map(|kind| (0..1024).map(move |n| format!("{kind}{n:0128}")))
        {
            stored.extend(has_room(&name, offered.iter()).then(|| encode_name(&name)));
            offered.push(name);
        }
        assert!(format!("LISTEN_FDNAMES={}", stored.join(":")).len() < 128 << 10);
        assert_eq!(
            ["file", "ram"].map(|kind| stored.iter().filter(|it| it.contains(kind)).count()),
            [640, 224]
        );
    }

    #[test]
    fn names_survive_the_store() {
        assert_eq!(encode_name("ram:db.1"), "rocewell-1.ram%3adb.1");
        for name in ["rdma:2001:db8::1", "sync-failed:wwid é%\n:5", ""] {
            assert_eq!(decode_name(&encode_name(name)), Some((FORMAT, name.to_owned())));
        }
        assert_eq!([decode_name("stored"), decode_name("rocewell-1.%3")], [None, None]);
    }
}
