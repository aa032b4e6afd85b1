//! What the subjects share.

pub use support::nvme::Transport::{Rdma, Tcp};
pub use support::nvme::*;
pub use support::reservations::Type::*;
pub use support::reservations::*;

pub const INVALID_FIELD: Status = Status::INVALID_FIELD.do_not_retry();
pub const COPY: u8 = 0x19;
/// The code and the cause.
pub const DIRECT_CONFLICT: (u32, u32) = (2, 11);
/// Features.
pub const NOTIFICATION_MASK: u8 = 0x82;
pub const PERSISTENCE: u8 = 0x83;
/// What [`Node::access`] gives.
pub const EVERYTHING: [bool; 2] = [true, true];
pub const READS: [bool; 2] = [true, false];
pub const NOTHING: [bool; 2] = [false, false];

/// Hosts 1, 2 and so on of the export `mixed`. The odd ones are on TCP, and the even ones on RDMA.
pub fn nodes<const N: usize>(site: &Site, nsid: u32) -> [Node; N] {
    std::array::from_fn(|index| {
        Node::new(site, index as u16 + 1, Transport::BOTH[index % 2], ("mixed", nsid))
    })
}

/// With two cores, both volumes of `MIXED`, and a listener for each protocol. No process may crash.
pub fn with_appliance(parts: &[&str], test: impl FnOnce(&Site, &Appliance<'_>)) {
    let site = site(&[&[&two_cores(), DIRECT_LISTENER, MIXED], parts].concat());
    let appliance = serve(&site);
    let processes = appliance.status()["processes"].take();
    test(&site, &appliance);
    assert_eq!(appliance.status()["processes"], processes, "one has crashed");
}

pub fn set_feature(node: &mut Node, feature: u8, nsid: u32, value: u32) -> Answer {
    let command = Command { nsid: nsid.into(), ..Command::set_features(feature, value) };
    node.controller.admin.run(command, Data::None)
}

pub fn get_feature(node: &mut Node, feature: u8, nsid: u32) -> Answer {
    let command = Command { cdw10: u32::from(feature).into(), ..Command::new(admin::GET_FEATURES, nsid) };
    node.controller.admin.run(command, Data::None)
}

/// No command of the node's I/O queue has been answered by the time that later ones, through the main thread and
/// through that queue, have been.
#[track_caller]
pub fn expect_no_answer_yet(node: &mut Node) {
    for _ in 0..20 {
        node.controller.active_namespaces();
        node.queue.run(Command::new(nvm::FLUSH, 99), Data::None);
    }
    assert_eq!(node.queue.unclaimed(), 0, "{:?}", node.queue);
}

/// An NSID that has passed to new data takes no I/O until the host has identified it.
pub fn identify(node: &mut Node, nsid: u32) {
    node.controller.identify::<[u8; 4096]>(rocewell_wire::nvme::identify::cns::NAMESPACE, nsid);
}
