//! A reservation is a volume's, and no part of its data.

use support::reservations::{CONFLICT, Node, State, Type};

use crate::common::*;

#[test]
fn a_clone_starts_without_a_reservation_and_a_rollback_keeps_the_latest() {
    on(Kind::Xfs, &[&pool("p")], |site, _| {
        let appliance = start(site);
        create(site, "db", MIB);
        let data = Drive::open(site, "db").fill(1);
        let node = |number, volume| Node::new(site, number, Transport::Tcp, (volume, 1));
        node(1, "db").reserve(Type::ExclusiveAccess);
        node(2, "db").register();
        snapshot(site, "s", "db");
        node(2, "db").fence(1, Type::ExclusiveAccess);
        let state = node(2, "db").report();
        for (name, field, source) in [("a", "from_snapshot", "s"), ("b", "from_volume", "db")] {
            done(site, "POST volumes", json!({ "name": name, field: source }));
            assert!(read(site, name) == data);
            assert_eq!(node(3, name).report(), State::default());
        }
        roll_back(site, "db", "s");
        let expect_kept =
            || assert_eq!((node(1, "db").try_write(), &node(1, "db").report()), (CONFLICT, &state));
        expect_kept();
        appliance.stop();
        let _appliance = start(site);
        expect_kept();
    });
}
