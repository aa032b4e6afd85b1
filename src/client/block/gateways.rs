//! Finding an address at which a session's volume is served.

use std::net::SocketAddr;
use std::thread::sleep;
use std::time::Duration;

use rocewell_engine::Time;
use rocewell_wire::claim::Claim;
use rustix::rand::{GetRandomFlags, getrandom};

use super::connect::{Attempt, Connection, Description, Failure};
use super::{Options, Protocol, Url};
use crate::initiator::{Discovered, NamedVolume, Patience};
use crate::{Error, ErrorKind, Memory, interrupt};

const ADDRESSES_MAX: usize = 128;
/// For a step of connecting while other addresses wait their turn.
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE_STEP: Duration = Duration::from_millis(20);
const PAUSE_STEPS_MAX: u32 = 25;

#[derive(Clone, Copy)]
struct Address {
    address: SocketAddr,
    /// Whether its discovery controller has had its chance.
    is_asked: bool,
    /// A referral led to it, so only a volume's identity can show that it is the right place.
    is_referred: bool,
}

impl Address {
    fn new(address: SocketAddr, is_referred: bool) -> Self {
        Self { address, is_asked: false, is_referred }
    }
}

/// All that a session needs to connect, and to do so again.
pub(super) struct Gateways {
    url: Url,
    memory: Memory,
    options: Options,
    /// The latest that worked is the first.
    addresses: Vec<Address>,
    /// Where the session last had its volume.
    served_at: Option<SocketAddr>,
    claim: Claim,
}

/// What a new connection must have in common with the last.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    pub last: Description,
    /// A write has gone unanswered, so the target must grant the claim.
    pub needs_claim: bool,
}

impl Gateways {
    pub fn new(url: Url, memory: &Memory, options: &Options) -> Result<Self, Error> {
        // Forked processes would get the same numbers from a generator in memory.
        let mut session = [0; 16];
        getrandom(&mut session, GetRandomFlags::empty()).map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("cannot get random numbers: {error}"))
        })?;
        let addresses = [url.address()].into_iter().chain(options.gateways.iter().copied());
        let addresses = addresses.map(|address| Address::new(address, false)).collect();
        let claim = Claim { session: zerocopy::transmute!(session), generation: 0 };
        Ok(Self { url, memory: memory.clone(), options: options.clone(), addresses, served_at: None, claim })
    }

    /// Tries each address once. It tries again only while a target says that the volume is not to be had yet.
    pub fn connect(&mut self) -> Result<Connection, Error> {
        let (patience, deadline) = (interrupt::patience(), Time::now() + self.options.reconnect);
        let mut rounds = 0;
        loop {
            let failure = match self.try_each(None, &patience) {
                Ok(connection) => {
                    self.options.nsid = Some(connection.description.volume.nsid);
                    return Ok(connection);
                }
                Err(failure) => failure,
            };
            interrupt::check()?;
            if !failure.is_passing || Time::now() >= deadline {
                return Err(failure.error);
            }
            rounds += 1;
            pause(rounds, &patience);
        }
    }

    /// Tries until `patience` is over, or the volume turns out to be another. Fails with the latest cause, if any.
    pub fn reconnect(
        &mut self,
        expected: Expected,
        patience: &Patience,
    ) -> Result<Connection, Option<Error>> {
        let mut cause = None;
        // An attempt looks at the time only while it waits, so a quick one would succeed however late it was.
        for rounds in (1..).take_while(|_| !patience.is_over()) {
            pause(rounds, patience);
            match self.try_each(Some(expected), patience) {
                Ok(connection) => return Ok(connection),
                Err(Failure { error, .. }) if error.kind() == ErrorKind::DataLost => return Err(Some(error)),
                Err(_) if patience.is_over() => break,
                Err(Failure { error, .. }) => cause = Some(error),
            }
        }
        Err(cause)
    }

    /// Puts the latest address last.
    pub fn move_on(&mut self) {
        self.addresses.rotate_left(1);
    }

    /// Fails as the first address did, unless another has a cause that will pass, or else has lost the volume.
    fn try_each(&mut self, expected: Option<Expected>, patience: &Patience) -> Result<Connection, Failure> {
        // Before the first connection, this is all that is known of the volume.
        let (mut failures, mut named) = (Vec::<Failure>::new(), None::<NamedVolume>);
        while failures.len() < self.addresses.len() && (failures.is_empty() || !patience.is_over()) {
            let index = failures.len();
            let Address { address, is_referred, .. } = self.addresses[index];
            if is_referred && expected.is_none() && named.is_none() {
                failures.push(elsewhere().into());
                continue;
            }
            let nsid = self.options.nsid.or(named.map(|named| named.nsid));
            let admitted = self.try_one(index, nsid, patience).and_then(|connection| {
                let found = connection.description;
                match (expected, named) {
                    (Some(expected), _) => check_same(found, expected, self.served_at == Some(address))?,
                    (None, Some(named)) if found.identity.id != Some(named.id) => Err(elsewhere())?,
                    (None, _) => {}
                }
                Ok(connection)
            });
            match admitted {
                Ok(connection) => {
                    self.served_at = Some(address);
                    self.addresses.rotate_left(index);
                    return Ok(connection);
                }
                Err(failure) => {
                    named = named.or(failure.volume);
                    failures.push(failure);
                }
            }
        }
        let rank = |failure: &Failure| (!failure.is_passing, failure.error.kind() != ErrorKind::DataLost);
        Err(failures.into_iter().min_by_key(rank).expect("one address was tried"))
    }

    fn try_one(
        &mut self,
        index: usize,
        nsid: Option<u32>,
        patience: &Patience,
    ) -> Result<Connection, Failure> {
        self.claim.generation += 1;
        let Self { url, memory, options, addresses, claim, .. } = self;
        let (reconnects, brief) = (!options.reconnect.is_zero(), options.timeout.min(STEP_TIMEOUT));
        let Address { address, is_asked, is_referred, .. } = addresses[index];
        let attempt = Attempt { url, address, memory, options, nsid, patience, timeout: brief };
        if reconnects && !is_asked && url.protocol() != Protocol::Direct {
            let found = attempt.discover();
            let is_down = |failure: &Failure| {
                matches!(
                    failure.error.kind(),
                    ErrorKind::Unavailable | ErrorKind::TimedOut | ErrorKind::Disconnected
                )
            };
            addresses[index].is_asked = !found.as_ref().is_err_and(is_down);
            for Discovered { address: other, is_referral } in found.unwrap_or_default() {
                let is_usable = other.is_ipv4() == address.is_ipv4()
                    && !other.ip().is_unspecified()
                    && (address.ip().is_loopback() || !other.ip().is_loopback());
                if is_usable
                    && addresses.len() < ADDRESSES_MAX
                    && addresses.iter().all(|known| known.address != other)
                {
                    addresses.push(Address::new(other, is_referred || is_referral));
                }
            }
        }
        let timeout = if addresses.len() > 1 { brief } else { options.timeout };
        Attempt { timeout, ..attempt }.connect(reconnects.then_some(*claim))
    }
}

fn elsewhere() -> Error {
    Error::new(ErrorKind::NotFound, "another gateway has an export of that name, but not the volume")
}

fn check_same(found: Description, expected: Expected, has_served: bool) -> Result<(), Error> {
    let (Description { volume, identity, .. }, Expected { last, needs_claim }) = (found, expected);
    let (kind, cause) = if identity.id.is_none() {
        (ErrorKind::Protocol, "the target does not say which volume it has")
    } else if identity.id != last.identity.id && !has_served {
        return Err(elsewhere());
    } else if identity.id != last.identity.id || volume.block_size != last.volume.block_size {
        (
            ErrorKind::DataLost,
            "the target now has another volume there, as it does when a RAM volume starts afresh",
        )
    } else if volume.size < last.volume.size {
        (ErrorKind::DataLost, "the volume has shrunk")
    } else if volume.transfer_max < last.volume.transfer_max {
        (ErrorKind::Protocol, "the target allows only shorter requests than the session's")
    } else if needs_claim && identity.instance.is_none() {
        (ErrorKind::Protocol, "the target cannot say whether an unanswered write may still land")
    } else {
        return Ok(());
    };
    Err(Error::new(kind, cause))
}

/// Longer after each round.
fn pause(rounds: u32, patience: &Patience) {
    (0..rounds.min(PAUSE_STEPS_MAX)).take_while(|_| !patience.is_over()).for_each(|_| sleep(PAUSE_STEP));
}
