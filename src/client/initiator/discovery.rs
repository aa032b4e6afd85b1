//! Asking a discovery controller where else a subsystem may be.

use std::net::SocketAddr;

use rocewell_wire::nvme::log::{DiscoveryEntry, DiscoveryHeader, page};
use rocewell_wire::nvme::{Command, text};

use super::{Initiator, Options, Result};

const ENTRIES_MAX: u64 = 1 << 16;

pub struct Discovered {
    pub address: SocketAddr,
    /// It is another appliance's, which may have an unrelated subsystem of the same name.
    pub is_referral: bool,
}

impl Initiator {
    /// The subsystem's addresses and the referrals, for one transport type. `options` are those that made this
    /// initiator, with the discovery NQN and no queues.
    pub fn discover(mut self, options: &Options, subsystem: &str, trtype: u8) -> Result<Vec<Discovered>> {
        let admin = self.enable_controller(options)?.admin;
        let buffer = self.admin_buffer.span();
        let mut read = |offset: usize, length: usize| {
            let command = Command::get_log_page(page::DISCOVERY, 0, offset as u64, length as u32);
            self.require(admin, "Get Log Page", command, buffer.first(length)).map(|_| buffer)
        };
        let count = read(0, DiscoveryHeader::SIZE)?.read::<DiscoveryHeader>(0).records.get().min(ENTRIES_MAX);
        let end = DiscoveryHeader::SIZE + count as usize * DiscoveryEntry::SIZE;
        let mut addresses = Vec::new();
        // The log may change between reads. That is harmless, as an address is only a place to try.
        for offset in (DiscoveryHeader::SIZE..end).step_by(buffer.len()) {
            let length = buffer.len().min(end - offset);
            let part = read(offset, length)?;
            let entries = (0..length).step_by(DiscoveryEntry::SIZE).map(|at| part.read::<DiscoveryEntry>(at));
            let is_wanted = |entry: &DiscoveryEntry| {
                entry.trtype == trtype
                    && (entry.subtype == DiscoveryEntry::SUBTYPE_REFERRAL
                        || text::nqn(&entry.subnqn) == Some(subsystem))
            };
            addresses.extend(entries.filter(is_wanted).filter_map(|entry| parse(&entry)));
        }
        Ok(addresses)
    }
}

fn parse(entry: &DiscoveryEntry) -> Option<Discovered> {
    let (ip, port) = (text::unpadded(&entry.traddr)?, text::unpadded(&entry.trsvcid)?);
    let address = SocketAddr::new(ip.parse().ok()?, port.parse().ok()?);
    Some(Discovered { address, is_referral: entry.subtype == DiscoveryEntry::SUBTYPE_REFERRAL })
}
