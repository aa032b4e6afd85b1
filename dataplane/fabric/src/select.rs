//! Which provider suits an address, and which addresses there are.

mod addresses;

use std::net::IpAddr;

pub use addresses::{LocalAddress, local_addresses, source_for};
pub(crate) use addresses::{interface_mtu, interface_of};

use crate::error::cannot;
use crate::sysfs::{self, Support};
pub use crate::tuning::ProviderKind;
use crate::{FabricError, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice {
    pub kind: ProviderKind,
    /// For people.
    pub reason: String,
}

/// The interfaces of the RDMA device that has this name or PCI address.
pub fn interfaces_of(device: &str) -> Vec<String> {
    sysfs::interfaces_of(sysfs::class(), device)
}

/// Why the soft provider would not get its packets on this address, if it would not. It can take some milliseconds.
pub fn soft_conflict(address: IpAddr) -> Option<String> {
    let interface = interface_of(address).ok()??;
    let Support::Owned { device } = sysfs::support(sysfs::class(), &interface, address) else {
        return None;
    };
    Some(format!(
        "RDMA device {device} owns {address}, and takes the packets for UDP port 4791 away from the soft provider"
    ))
}

/// For a [`soft_conflict`].
pub const SOFT_CONFLICT_CURE: &str = "set provider = \"verbs\", or unload the device's RDMA driver";

/// What `provider = "auto"` means for one local address.
///
/// [`FabricError::Unavailable`] says what is being waited for: ask again later. A NIC that can do RDMA
/// never falls back to `soft`, or the order in which a machine boots would decide its speed.
pub fn choose(address: IpAddr) -> Result<Choice> {
    use ProviderKind::{Soft, Verbs};
    let address = address.to_canonical();
    let soft = |reason| Ok(Choice { kind: Soft, reason });
    let wait = |reason| Err(FabricError::Unavailable(reason));
    if address.is_unspecified() {
        return Err(FabricError::Invalid("a provider serves one address, not a wildcard"));
    }
    if address.is_loopback() {
        return soft(format!("{address} is a loopback address"));
    }
    let Some(interface) = interface_of(address).map_err(cannot("list the interfaces"))? else {
        return wait(format!("waiting for {address} to appear on an interface that is up"));
    };
    match sysfs::support(sysfs::class(), &interface, address) {
        Support::Owned { device } => match crate::verbs::probe(address) {
            Ok(()) => Ok(Choice { kind: Verbs, reason: format!("RDMA device {device} owns {address}") }),
            Err(error) => wait(format!("waiting for RDMA device {device} to be usable: {error}")),
        },
        Support::GidMissing { device } => {
            wait(format!("waiting for RDMA device {device} to have a RoCEv2 GID for {address}"))
        }
        Support::DriverMissing { nic } => wait(format!(
            "waiting for the RoCE driver of {nic}, which can do RDMA; load it, or set provider = \"soft\""
        )),
        Support::None => soft(format!("{interface} has no RDMA device")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_loopback_address_is_soft() {
        for address in ["127.0.0.1", "127.9.8.7", "::1", "::ffff:127.0.0.1"] {
            assert_eq!(choose(address.parse().unwrap()).unwrap().kind, ProviderKind::Soft);
        }
    }

    #[test]
    fn an_absent_address_is_waited_for_and_a_wildcard_is_refused() {
        let absent = choose("2001:db8::dead".parse().unwrap());
        assert!(matches!(absent, Err(FabricError::Unavailable(reason)) if reason.contains("2001:db8::dead")));
        assert!(matches!(choose("0.0.0.0".parse().unwrap()), Err(FabricError::Invalid(_))));
    }
}
