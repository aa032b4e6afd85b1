//! The discovery log: where one host can reach the subsystems that admit it, and the other gateways.

use std::net::{IpAddr, SocketAddr};

use rocewell_auth::{TlsMode, check_access};
use rocewell_wire::nvme::fabrics::{ADMIN_QUEUE_ENTRIES, CONTROLLER_DYNAMIC, DISCOVERY_NQN};
use rocewell_wire::nvme::log::{DiscoveryEntry, DiscoveryHeader};
use rocewell_wire::nvme::text;
use zerocopy::IntoBytes;

use super::{Catalog, Listener, ListenerKind};

/// `local` is the address at which the host has reached us.
pub(super) fn page(catalog: &Catalog, generation: u64, host: &str, local: IpAddr) -> Vec<u8> {
    let entries = entries(catalog, host, local);
    let records = (entries.len() as u64).into();
    let header = DiscoveryHeader { generation: generation.into(), records, ..Default::default() };
    [header.as_bytes(), entries.as_bytes()].concat()
}

pub(super) fn entries(catalog: &Catalog, host: &str, local: IpAddr) -> Vec<DiscoveryEntry> {
    let (mut entries, has_tls_key) = (Vec::new(), catalog.tls_hosts.contains_key(host));
    for subsystem in &catalog.subsystems {
        for (port_id, listener) in (catalog.first_port_id()..).zip(&catalog.listeners) {
            let is_allowed = check_access(Some(&subsystem.access), &listener.name, host, false).is_ok()
                && !(has_tls_key && listener.tls == TlsMode::Off);
            if let Some(address) = reachable_address(listener, local).filter(|_| is_allowed) {
                let address = SocketAddr::new(address, listener.address.port());
                let entry = entries.push_mut(entry(&subsystem.nqn, port_id, listener.kind, address));
                if has_tls_key || listener.tls == TlsMode::Required {
                    entry.treq |= DiscoveryEntry::TREQ_SECURE_CHANNEL_REQUIRED;
                    entry.tsas[0] = DiscoveryEntry::SECTYPE_TLS_1_3;
                }
            }
        }
    }
    for (port_id, &(kind, address)) in (1..).zip(&catalog.referrals) {
        let subtype = DiscoveryEntry::SUBTYPE_REFERRAL;
        entries.push(DiscoveryEntry { subtype, ..entry(DISCOVERY_NQN, port_id, kind, address) });
    }
    entries
}

/// A wildcard stands for the address that the host has used already. Loopback is no use to other machines.
fn reachable_address(listener: &Listener, local: IpAddr) -> Option<IpAddr> {
    match listener.address.ip() {
        _ if !listener.is_up => None,
        wildcard if wildcard.is_unspecified() => (wildcard.is_ipv4() == local.is_ipv4()).then_some(local),
        address => (!address.is_loopback() || local.is_loopback()).then_some(address),
    }
}

fn entry(nqn: &str, port_id: u16, kind: ListenerKind, address: SocketAddr) -> DiscoveryEntry {
    let (trtype, tsas) = match kind {
        ListenerKind::Rdma => (DiscoveryEntry::TRTYPE_RDMA, DiscoveryEntry::TSAS_ROCE_V2),
        ListenerKind::Tcp => (DiscoveryEntry::TRTYPE_TCP, [0; 256]),
    };
    DiscoveryEntry {
        trtype,
        adrfam: if address.is_ipv4() { DiscoveryEntry::ADRFAM_IPV4 } else { DiscoveryEntry::ADRFAM_IPV6 },
        subtype: DiscoveryEntry::SUBTYPE_NVM,
        // A secure channel that is not required is left unspecified: libnvme 1.3 takes "not required" as an offer of TLS, and fails.
        treq: DiscoveryEntry::TREQ_FLOW_CONTROL_OPTIONAL,
        portid: port_id.into(),
        cntlid: CONTROLLER_DYNAMIC.into(),
        asqsz: ADMIN_QUEUE_ENTRIES.into(),
        trsvcid: text::space_padded(&address.port().to_string()),
        subnqn: text::zero_padded(nqn),
        traddr: text::space_padded(&address.ip().to_string()),
        tsas,
        ..DiscoveryEntry::default()
    }
}
