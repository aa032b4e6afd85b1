//! The data path: what crosses the network, and what a bad record does.

use rocewell_auth::Derivation::Standard;
use rocewell_auth::Names;
use rocewell_wire::nvme::tcp::{Digests, Framing};

use crate::common::*;

#[test]
fn data_of_every_size_comes_back_and_none_shows_on_the_wire() {
    let site = keyed_site("required");
    let (_appliance, tap) = (serve(&site), Tap::new(&site));
    let psk = psk(KEY, 0, Standard, Names { host: HOST_NQN, subsystem: &nqn("mixed") });
    let marker = b"nobody may read this on the wire";
    for (flags, has_digests) in [
        (&["-nocommands"][..], false),
        (&["-nocommands", "-max_send_frag", "777", "-record_padding", "512"], true),
    ] {
        let mut host = Tunnel::with(&site, tap.address, psk.clone(), flags).host;
        host.framing = Framing { digests: Digests { header: has_digests, data: has_digests }, alignment: 0 };
        let mut controller = host.connect("mixed");
        let mut queue = controller.io_queue();
        for (nsid, blocks) in
            [RAM, FILE].into_iter().flat_map(|nsid| [1, 3, 4, 5, 32, 100].map(|blocks| (nsid, blocks)))
        {
            let mut data = pattern(fastrand::u64(..), blocks * BLOCK);
            data.chunks_mut(512).for_each(|sector| sector[..marker.len()].copy_from_slice(marker));
            queue.write(nsid, 7, &data).ok();
            assert!(queue.read(nsid, 7, blocks) == data, "{blocks} blocks");
        }
    }
    let capture = tap.capture();
    let shows = |text: &[u8]| capture.windows(text.len()).any(|window| window == text);
    assert!(shows(psk.identity.as_bytes()), "the identity is the one thing that does");
    assert!(capture.len() > 4 * MIB && !shows(marker));
}

#[test]
fn a_host_that_is_slow_to_read_gets_every_record() {
    let site = keyed_site("required");
    let _appliance = serve(&site);
    let mut controller = Tunnel::new(&site, usual_psk()).host.connect("scratch");
    let (mut queue, data) = (controller.io_queue(), pattern(1, 128 * BLOCK));
    queue.write(1, 0, &data).ok();
    // Far more than the sockets on the way hold.
    let reads = Vec::from_iter(
        (0..100).map(|_| queue.submit(Command::io(nvm::READ, 1, 0, 128), Data::In(data.len()))),
    );
    prove_alive(&mut controller.io_queue(), 1);
    assert!(reads.into_iter().all(|cid| queue.wait(cid).ok().data == data));
}

#[test]
fn a_bad_record_ends_only_its_connection_and_writes_nothing() {
    let site = keyed_site("required");
    let (appliance, tap) = (serve(&site), Tap::new(&site));
    let mut controller =
        Tunnel::with(&site, tap.address, usual_psk(), &["-nocommands"]).host.connect("scratch");
    let mut bystander = controller.io_queue();
    for (fault, cause) in [
        (Fault::FlipBit, "was damaged"),
        (Fault::CutShort, "cut short"),
        (Fault::Downgrade, "was damaged"),
        (Fault::Replay, "was damaged"),
    ] {
        let mut queue = controller.io_queue();
        let ended = next_disconnect(&appliance, || {
            tap.spoil(fault);
            queue.submit(Command::io(nvm::WRITE, 1, 0, 1), Data::InCapsule(&[1; BLOCK]));
            while queue.next_answer().is_ok() {}
        });
        assert!(ended["reason"].as_str().unwrap().contains(cause), "{fault:?}: {ended}");
        // Only the copy of a replayed record is bad.
        assert_eq!(is_zero(&bystander.read(1, 0, 1)), !matches!(fault, Fault::Replay), "{fault:?}");
    }
    controller.keep_alive();
}

#[test]
fn a_host_may_update_its_key_and_say_goodbye() {
    let site = keyed_site("required");
    let (appliance, tap) = (serve(&site), Tap::new(&site));
    let tunnel = Tunnel::with(&site, tap.address, usual_psk(), &[]);
    let mut controller = tunnel.host.connect("scratch");
    let mut queue = controller.io_queue();
    for order in ["k", "K", "K", "k"] {
        tunnel.update_key(&mut queue, order);
        queue.run(Command::io(nvm::WRITE, 1, 0, 1), Data::InCapsule(&[7; BLOCK])).ok();
        assert_eq!(queue.read(1, 0, 1), [7; BLOCK]);
    }
    assert_eq!(next_disconnect(&appliance, || drop(queue))["reason"], "the host disconnected");

    // But not so often at once that a core would be held up.
    let tunnel = Tunnel::with(&site, tap.address, usual_psk(), &["-record_padding", "512"]);
    controller.host.address = tunnel.host.address;
    let mut queue = controller.io_queue();
    tap.spoil(Fault::Gather(7));
    (0..8).for_each(|_| tunnel.update_key(&mut queue, "k"));
    expect_disconnect(&appliance, Transport::Tcp, "too many TLS records with no data");
    controller.keep_alive();
}

#[test]
fn a_broken_pdu_is_answered_inside_tls() {
    let site = keyed_site("required");
    let _appliance = serve(&site);
    let mut queue = Tunnel::new(&site, usual_psk()).host.open(0);
    queue.send_bytes(&[22; 24]);
    assert!(matches!(queue.ended(), Ended::Terminated(_)));
}
