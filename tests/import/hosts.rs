//! What a host finds when the imported config is served.

use std::fs;

use rocewell_wire::nvme::identify::{Controller, Namespace, cns};
use rocewell_wire::nvme::text;
use support::nvme::*;

use crate::{DISK, NQN, NVMET, SPDK, UUID, holding, import_from};

#[test]
fn a_host_finds_the_same_identifiers_and_data_and_a_stranger_is_refused() {
    let spdk_nguid = 0x0123_4567_89ab_cdef_0123_4567_89ab_cdef_u128;
    for (saved, serial, model, nguid) in [
        (NVMET, "8f2c1d7a90b34e65", "Linux", 0),
        (SPDK, "SPDK00000000000001", "SPDK bdev Controller", spdk_nguid),
    ] {
        let site = Site::new(&[]);
        let (disk, data) = (site.path("orders.img"), pattern(1, MIB));
        let saved = saved.replace(DISK, disk.to_str().unwrap()).replace("192.0.2.1", &site.ip.to_string());
        let imported = import_from(holding(saved), "--block-size 512");
        imported.is_complete();
        fs::write(disk, &data).unwrap();
        site.configure(&[&imported.text]);
        let checked = site.command("check").output().unwrap();
        assert!(checked.status.success(), "{checked:?}");

        let _appliance = serve(&site);
        let stranger = Host::new(&site, Transport::Tcp);
        assert!(stranger.try_connect(NQN).is_err());
        let host = Host { nqn: "app1".into(), ..stranger };
        let mut controller = wait_for("the volume", || host.try_connect(NQN).ok()).enabled();
        let id: Controller = controller.identify(cns::CONTROLLER, 0);
        assert_eq!((text::unpadded(&id.sn).unwrap(), text::unpadded(&id.mn).unwrap()), (serial, model));
        assert_eq!(controller.active_namespaces(), [3]);
        let namespace: Namespace = controller.identify(cns::NAMESPACE, 3);
        assert_eq!((namespace.nsze.get(), namespace.format().lbads), (2048, 9));
        assert_eq!(namespace.nguid, nguid.to_be_bytes());

        let uuid = u128::from_str_radix(&UUID.replace('-', ""), 16).unwrap().to_be_bytes();
        let listed_nguid =
            if nguid == 0 { Vec::new() } else { [&[2, 16, 0, 0][..], &namespace.nguid].concat() };
        let descriptors: [u8; 64] = controller.identify(cns::NAMESPACE_DESCRIPTORS, 3);
        assert!(descriptors.starts_with(&[&[3, 16, 0, 0][..], &uuid, &listed_nguid, &[4, 1]].concat()));
        let answer = controller.io_queue().run(Command::io(nvm::READ, 3, 8, 8), Data::In(4096)).ok();
        assert_eq!(answer.data, data[4096..8192]);
    }
}

#[test]
fn volumes_without_an_nguid_are_not_taken_for_one_another() {
    let site = Site::new(&[]);
    let mut saved = crate::saved_nvmet();
    let namespaces = [1, 2].map(|nsid| {
        let path = site.path(&format!("{nsid}.img"));
        fs::write(&path, pattern(nsid.into(), MIB)).unwrap();
        crate::namespace(nsid.into(), path.to_str().unwrap(), nsid)
    });
    saved["subsystems"][0]["namespaces"] = namespaces.to_vec().into();
    saved["ports"][0]["addr"]["traddr"] = site.ip.to_string().into();
    site.configure(&[&crate::import(&saved).text]);
    // The second start finds the identities that the first saved.
    for _ in 0..2 {
        let appliance = serve(&site);
        let is_served = |volume: &Value| volume["state"] == "online" && volume["nguid"] == "none";
        appliance
            .status_when("both volumes", |status| [0, 1].iter().all(|at| is_served(&status["volumes"][at])));
        appliance.stop();
    }
}
