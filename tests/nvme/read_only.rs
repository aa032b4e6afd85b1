//! A volume that is read-only in one export, and writable in another.

use rocewell_wire::nvme::event::{AsyncEvent, ENABLE_NAMESPACE_CHANGED};
use rocewell_wire::nvme::feature::ASYNC_EVENT_CONFIGURATION;
use rocewell_wire::nvme::identify::{Namespace, cns};

use support::nvme::*;

use crate::copy::{copy, verify};

fn exports(is_protected: bool) -> String {
    format!(
        "{MIXED}[[export]]\nname = 'backup'\nhosts = 'any'\n\
         volumes = [{{ name = 'ram', read_only = {is_protected} }}, {{ name = 'file', read_only = {is_protected} }}]\n"
    )
}

fn is_protected(controller: &mut Controller, nsid: u32) -> bool {
    controller.identify::<Namespace>(cns::NAMESPACE, nsid).nsattr == Namespace::NSATTR_WRITE_PROTECTED
}

#[test]
fn one_export_refuses_every_change_and_sees_those_of_the_other() {
    on_both(&[&exports(true)], |_, host| {
        let (mut writer, mut backup) = (host.connect("mixed"), host.connect("backup"));
        let (mut writes, mut queue) = (writer.io_queue(), backup.io_queue());
        for nsid in [RAM, FILE] {
            assert!(is_protected(&mut backup, nsid) && !is_protected(&mut writer, nsid));
            let data = pattern(fastrand::u64(..), BLOCK);
            writes.write(nsid, 0, &data).ok();
            let fused = |opcode, flag| Command {
                flags: Command::FLAGS_SGL | flag,
                ..Command::io(opcode, nsid, 0, 1)
            };
            let compare =
                queue.submit(fused(nvm::COMPARE, Command::FLAGS_FUSE_FIRST), Data::InCapsule(&data));
            for answer in [
                queue.run(fused(nvm::WRITE, Command::FLAGS_FUSE_SECOND), Data::InCapsule(&[1; BLOCK])),
                queue.write(nsid, 0, &[1; BLOCK]),
                queue.write(nsid, 0, &vec![1; MIB]),
                queue.run(Command::io(nvm::WRITE_ZEROES, nsid, 0, 1), Data::None),
                deallocate(&mut queue, nsid, &[(0, 1)]),
                copy(&mut queue, nsid, 0, &[(1, 1)]),
            ] {
                assert_eq!(answer.status, Status::WRITE_PROTECTED.do_not_retry());
            }
            assert_eq!(queue.wait(compare).status, Status::ABORTED_FAILED_FUSED.do_not_retry());
            queue.run(Command::new(nvm::FLUSH, nsid), Data::None).ok();
            queue.run(Command::io(nvm::COMPARE, nsid, 0, 1), Data::InCapsule(&data)).ok();
            assert_eq!(verify(&mut queue, nsid, 0, 1), Status::SUCCESS);
            assert!(queue.read(nsid, 0, 1) == data);
        }
    });
}

#[test]
fn a_connected_host_hears_that_it_has_lost_the_right_to_write() {
    let site = site(&[&exports(false)]);
    let _appliance = serve(&site);
    let mut backup = Host::new(&site, Transport::Tcp).connect("backup");
    let mut queue = backup.io_queue();
    prove_alive(&mut queue, RAM);
    backup.set_feature(ASYNC_EVENT_CONFIGURATION, ENABLE_NAMESPACE_CHANGED).ok();
    let request = backup.request_event();
    site.configure(&[RDMA_LISTENER, TCP_LISTENER, &exports(true)]);
    assert!(site.admin(&["reload"]).status.success());
    assert_eq!(queue.write(RAM, 0, &[1; BLOCK]).status, Status::WRITE_PROTECTED.do_not_retry());
    assert_eq!(AsyncEvent::parse(backup.admin.wait(request).ok().result), AsyncEvent::NAMESPACE_CHANGED);
    assert!(is_protected(&mut backup, RAM));
}

#[test]
fn a_direct_session_can_only_read_too() {
    use support::direct::client::{Nic, READ, WRITE, message};
    let site = support::direct::direct_site(&[&exports(true)]);
    let _appliance = serve(&site);
    let mut nic = Nic::new();
    for (export, written) in [("backup", (2, 8)), ("mixed", (0, 0))] {
        nic.reset();
        let _channel = nic.session(&site, export, 0, 1);
        assert_eq!([READ, WRITE].map(|kind| nic.request(0, &message(kind, 4096, 0, 0))), [(0, 0), written]);
    }
}
