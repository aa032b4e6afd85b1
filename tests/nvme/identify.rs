//! Identify and the logs: all that is advertised works, and nothing else does.

use rocewell_wire::nvme::identify::{self, Controller as Id, Namespace, cns};
use rocewell_wire::nvme::log::{AnaGroup, AnaHeader, Effects, ErrorEntry, FirmwareSlots, Smart, page};
use rocewell_wire::nvme::opcode::{Direction, FABRICS};
use rocewell_wire::nvme::text;

use support::nvme::*;

#[test]
fn the_controller_states_its_identity_and_limits() {
    on_both(&[SCRATCH], |appliance, host| {
        let (mut controller, second) = (host.connect("scratch"), host.connect("scratch"));
        let id: Id = controller.identify(cns::CONTROLLER, 0);
        assert_eq!(appliance.status()["exports"][0]["serial"], text::unpadded(&id.sn).unwrap());
        assert_eq!(text::nqn(&id.subnqn).unwrap(), nqn("scratch"));
        assert!(id.cntlid.get() == controller.id && controller.id != second.id);
        assert_eq!((4096 << id.mdts, id.in_capsule_bytes(), id.msdbd, id.icdoff.get()), (MIB, 4096, 1, 0));
        assert_eq!(id.sgls.get() & Id::SGLS_KEYED != 0, host.transport == Transport::Rdma);
        assert_eq!(id.sgls.get() & Id::SGLS_LONGER_THAN_DATA, 0);
        // Compare, Dataset Management, Write Zeroes, Select, reservations, Verify and Copy; no optional admin command.
        assert_eq!((id.oncs.get(), id.fuses.get(), id.oacs.get(), id.cmic), (0b1_1011_1101, 1, 0, 0b1011));
        assert_eq!((id.anagrpmax, id.nanagrpid, id.mnan, id.anacap), (id.nn, id.nn, id.nn, 0b100_0101));
        assert_eq!((id.vwc & Id::VWC_PRESENT, id.acwu.get(), id.kas.get()), (0, 0, 5));
        let firmware: FirmwareSlots = controller.log(page::FIRMWARE_SLOT, NSID_ALL, 0);
        assert_eq!((firmware.active, firmware.revisions[0]), (1, id.fr));
    });
}

#[test]
fn namespaces_have_their_size_format_and_identity() {
    let config = "[[volume]]\nname = 'a'\nbackend = 'ram'\nsize = '1MiB'\n\
                  [[volume]]\nname = 'b'\nbackend = 'file'\npath = 'b'\nsize = '2MiB'\nblock_size = 512\n\
                  [[export]]\nname = 'e'\nvolumes = ['a', { name = 'b', nsid = 1024 }]\nhosts = 'any'\n";
    on_both(&[config], |appliance, host| {
        let mut controller = host.connect("e");
        assert_eq!(controller.active_namespaces(), [1, 1024]);
        assert_eq!(controller.identify::<[u32; 2]>(cns::ACTIVE_NAMESPACES, 1).map(u32::from_le), [1024, 0]);
        for (nsid, name, blocks, shift) in [(1, "a", 256, 12), (1024, "b", 4096, 9)] {
            let namespace: Namespace = controller.identify(cns::NAMESPACE, nsid);
            assert_eq!(
                (namespace.nsze.get(), namespace.format().lbads, namespace.nsattr),
                (blocks, shift, 0)
            );
            assert!(!is_zero(&namespace.nguid), "ESXi needs an NGUID");
            let list: [u8; 40] = controller.identify(cns::NAMESPACE_DESCRIPTORS, nsid);
            let uuid = named(&appliance.status()["volumes"], name)["uuid"].as_str().unwrap().replace('-', "");
            let uuid = u128::from_str_radix(&uuid, 16).unwrap().to_be_bytes();
            assert_eq!(list[..], [&[3, 16, 0, 0][..], &uuid, &[2, 16, 0, 0], &namespace.nguid].concat());
        }
        assert!(is_zero(&controller.identify::<[u8; identify::LENGTH]>(cns::NAMESPACE, 2)), "it is inactive");
        for (cns, nsid, length, status) in [
            (cns::NAMESPACE, 0, 4096, Status::INVALID_NAMESPACE),
            (cns::NAMESPACE, 1025, 4096, Status::INVALID_NAMESPACE),
            (cns::ACTIVE_NAMESPACES, NSID_ALL, 4096, Status::INVALID_NAMESPACE),
            (cns::NAMESPACE_DESCRIPTORS, 2, 4096, Status::INVALID_NAMESPACE),
            (0x7f, 0, 4096, Status::INVALID_FIELD),
            (cns::CONTROLLER, 0, 512, Status::SGL_LENGTH_INVALID),
        ] {
            let answer = controller.admin.run(Command::identify(cns, nsid), Data::In(length));
            assert_eq!(answer.status, status.do_not_retry(), "CNS {cns}, NSID {nsid}");
        }
    });
}

#[test]
fn a_file_is_thin_and_states_what_it_takes() {
    on_both(&[MIXED], |_, host| {
        let mut controller = host.connect("mixed");
        let mut queue = controller.io_queue();
        let mut wait_for_use = |blocks: u64| {
            // The filesystem's own records count too.
            let is_near = |id: &Namespace| (blocks..blocks + 8).contains(&id.nuse.get());
            wait_for("the use", || Some(controller.identify(cns::NAMESPACE, FILE)).filter(is_near))
        };
        let empty = wait_for_use(0);
        assert_eq!(
            (empty.nsfeat & Namespace::NSFEAT_THIN, empty.ncap.get()),
            (Namespace::NSFEAT_THIN, BLOCKS)
        );
        queue.write(FILE, 0, &vec![1; MIB]).ok();
        wait_for_use((MIB / BLOCK) as u64);
        deallocate(&mut queue, FILE, &[(0, BLOCKS as u32)]).ok();
        wait_for_use(0);
        let ram: Namespace = controller.identify(cns::NAMESPACE, RAM);
        assert_eq!((ram.nsfeat, ram.nuse.get()), (0, BLOCKS));
    });
}

#[test]
fn blocks_that_are_smaller_than_the_filesystems_come_with_its_size() {
    on_both(&[&MIXED.replace("path =", "block_size = 512\npath =")], |appliance, host| {
        let blocks = (rustix::fs::statvfs(appliance.site.path("file")).unwrap().f_frsize / 512) as u16;
        let id: Namespace = host.connect("mixed").identify(cns::NAMESPACE, FILE);
        assert_ne!(id.nsfeat & Namespace::NSFEAT_PREFERRED_UNITS, 0);
        assert_eq!([id.npwg, id.npwa, id.npdg, id.npda, id.nows].map(|it| it.get() + 1), [blocks; 5]);
    });
}

#[test]
fn the_ana_log_is_as_long_as_identify_says_that_it_can_be() {
    on_both(&[MIXED], |_, host| {
        let mut controller = host.connect("mixed");
        let id: Id = controller.identify(cns::CONTROLLER, 0);
        let length =
            AnaHeader::SIZE + id.nanagrpid.get() as usize * AnaGroup::SIZE + id.mnan.get() as usize * 4;
        assert_eq!(controller.log::<AnaHeader>(page::ANA, 0, 0).groups, 2);
        for offset in (4096..length).step_by(4096).chain([length - 4]) {
            assert!(is_zero(&controller.log::<[u8; 4096]>(page::ANA, 0, offset)));
        }
        let beyond = Command::get_log_page(page::ANA, 0, length as u64 + 4, 4);
        assert_eq!(controller.admin.run(beyond, Data::In(4)).status, Status::INVALID_FIELD.do_not_retry());
    });
}

#[test]
fn the_effects_log_lists_exactly_the_opcodes_that_exist() {
    on_both(&[SCRATCH], |_, host| {
        let mut controller = host.connect("scratch");
        let effects: Effects = controller.log(page::EFFECTS, NSID_ALL, 0);
        let mut io = controller.io_queue();
        for (queue, listed, waits) in [
            (&mut controller.admin, effects.admin, admin::ASYNC_EVENT_REQUEST),
            (&mut io, effects.io, FABRICS),
        ] {
            for opcode in (0..=u8::MAX).filter(|opcode| ![waits, FABRICS].contains(opcode)) {
                let data =
                    if Direction::of(opcode) == Direction::ToHost { Data::In(BLOCK) } else { Data::None };
                let exists =
                    queue.run(Command::new(opcode, 1), data).status != Status::INVALID_OPCODE.do_not_retry();
                assert_eq!(
                    exists,
                    listed[usize::from(opcode)].get() & Effects::SUPPORTED != 0,
                    "{opcode:#x}"
                );
            }
        }
    });
}

#[test]
fn the_health_log_counts_each_namespace() {
    on_both(&[MIXED], |_, host| {
        let mut controller = host.connect("mixed");
        let totals = |controller: &mut Controller| {
            [RAM, FILE, NSID_ALL].map(|nsid| controller.log::<Smart>(page::SMART, nsid, 0))
        };
        let before = totals(&mut controller);
        let mut queue = controller.io_queue();
        queue.write(FILE, 0, &vec![1; 250 * BLOCK]).ok();
        queue.read(RAM, 0, 1);
        queue.read(FILE, 0, 1);
        let growth: Vec<_> = std::iter::zip(before, totals(&mut controller))
            .map(|(old, new)| {
                let fields =
                    |it: Smart| [it.host_reads, it.host_writes, it.data_units_written].map(|it| it.get());
                [0, 1, 2].map(|field| fields(new)[field] - fields(old)[field])
            })
            .collect();
        assert_eq!(growth, [[1, 0, 0], [1, 1, 2], [2, 1, 2]]);
        for (page, nsid, status) in
            [(page::SMART, 3, Status::INVALID_NAMESPACE), (page::DISCOVERY, 0, Status::INVALID_LOG_PAGE)]
        {
            let answer = controller.admin.run(Command::get_log_page(page, nsid, 0, 512), Data::In(512));
            assert_eq!(answer.status, status.do_not_retry());
        }
    });
}

#[test]
fn the_error_log_has_this_controllers_failures_newest_first() {
    on_both(&[SCRATCH], |_, host| {
        let (mut controller, mut other) = (host.connect("scratch"), host.connect("scratch"));
        let mut queue = controller.io_queue();
        let failures = [BLOCKS, BLOCKS + 7].map(|lba| queue.write(1, lba, &[0; BLOCK]));
        let [newer, older, unused] = wait_for("two entries", || {
            Some(controller.log::<[ErrorEntry; 3]>(page::ERROR, NSID_ALL, 0)).filter(|log| log[0].count == 2)
        });
        assert_eq!((newer.sq_id.get(), newer.nsid.get(), newer.lba.get()), (1, 1, BLOCKS + 7));
        assert_eq!(
            (older.cid.get(), older.status_field.get()),
            (failures[0].cid, failures[0].status.field())
        );
        assert_eq!(unused, ErrorEntry::default());
        assert_eq!(other.log::<ErrorEntry>(page::ERROR, NSID_ALL, 0), ErrorEntry::default());
    });
}
