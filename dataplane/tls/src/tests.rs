use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rocewell_auth::{Derivation, HostTlsKey, IdentityError, Names, Psk, TlsKey};
use rocewell_engine::Mapping;

use super::*;

const SHA256: &str = "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:";
const SHA384: &str =
    "NVMeTLSkey-1:02:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwP/w0S89ELi3W2LxIcLXVsDn8kXZQ==:";
const OTHER: &str = "NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";
const NAMES: Names<'static> = Names { host: "nqn.host", subsystem: "nqn.subsystem" };

fn offers(key: &str, names: Names<'_>) -> [Psk; 2] {
    let key: TlsKey = key.parse().unwrap();
    [TlsKey::psk_of_version_0, TlsKey::psk_of_version_1]
        .map(|psk| psk(&key, names, Derivation::Standard).unwrap())
}

fn controller(key: &str) -> Handshake {
    let key = HostTlsKey { key: key.parse().unwrap(), derivation: Derivation::Standard };
    Handshake::controller(Arc::new([(NAMES.host.to_owned(), key)].into())).unwrap()
}

fn sockets() -> [UnixStream; 2] {
    <[_; 2]>::from(UnixStream::pair().unwrap()).map(|socket| {
        socket.set_nonblocking(true).unwrap();
        socket
    })
}

/// The host's session and the controller's, or the controller's error.
fn shake_hands(offers: &[Psk], key: &str) -> Result<[Session; 2], HandshakeError> {
    let (mut host, mut controller, [near, far]) =
        (Handshake::host(offers).unwrap(), controller(key), sockets());
    assert!(host.advance(&near).unwrap().is_none());
    assert!(controller.advance(&far)?.is_none());
    Ok([host.advance(&near).unwrap().unwrap(), controller.advance(&far)?.unwrap()])
}

fn layers() -> [RecordLayer; 2] {
    shake_hands(&offers(SHA256, NAMES), SHA256).unwrap().map(|session| RecordLayer::new(session).unwrap())
}

fn seal(layer: &mut RecordLayer, data: &[u8]) -> Vec<u8> {
    let (memory, mut sealed) = (Mapping::anonymous(data.len()).unwrap(), Vec::new());
    memory.span().write(0, data);
    layer.seal(&[memory.span().first(data.len())], &mut |record| sealed.extend_from_slice(record)).unwrap();
    sealed
}

/// What it yields, `step` bytes at a time, and the error if there is one.
fn open(layer: &mut RecordLayer, sealed: &[u8], step: usize) -> (Vec<u8>, Option<RecordError>) {
    let [memory, into] = [sealed.len(), step].map(|length| Mapping::anonymous(length).unwrap());
    memory.span().write(0, sealed);
    let (mut input, mut data) = (Ciphertext::new(memory.span().first(sealed.len())), Vec::new());
    loop {
        match layer.open(&mut input, into.span().first(step)) {
            Ok(0) => return (data, None),
            Ok(length) => data.extend(into.span().first(length).to_vec()),
            Err(error) => return (data, Some(error)),
        }
    }
}

#[test]
fn the_keys_hash_chooses_the_cipher_suite() {
    for (key, suite) in [(SHA256, "TLS_AES_128_GCM_SHA256"), (SHA384, "TLS_AES_256_GCM_SHA384")] {
        let offers = offers(key, NAMES);
        for offered in [&offers[..1], &offers[1..], &offers[..]] {
            let [host, controller] = shake_hands(offered, key).unwrap();
            assert_eq!((&*controller.cipher_suite, &*controller.peer.host), (suite, NAMES.host));
            assert_eq!(controller.peer.subsystem, NAMES.subsystem);
            let [mut host, mut controller] = [host, controller].map(|it| RecordLayer::new(it).unwrap());
            assert_eq!(open(&mut controller, &seal(&mut host, b"ping"), 99), (b"ping".into(), None));
            assert_eq!(open(&mut host, &seal(&mut controller, b"pong"), 99), (b"pong".into(), None));
        }
    }
}

#[test]
fn a_refusal_has_its_cause() {
    let [old, new] = offers(OTHER, NAMES);
    let short_binder = Psk { secret: vec![1; 32], ..offers(SHA384, NAMES)[0].clone() };
    for (offered, key, cause) in [
        (vec![old.clone()], SHA256, HandshakeError::WrongKey),
        (vec![old.clone(), new], SHA256, IdentityError::OtherKey.into()),
        (vec![old.clone()], SHA384, IdentityError::OtherHash.into()),
        (vec![short_binder], SHA384, HandshakeError::BinderHash),
        (offers(SHA256, Names { host: "nqn.other", ..NAMES }).into(), SHA256, HandshakeError::UnknownHost),
        (vec![Psk { identity: "alice".into(), ..old }], SHA256, IdentityError::Form.into()),
        (vec![], SHA256, HelloError::NoPsk.into()),
    ] {
        assert_eq!(shake_hands(&offered, key).unwrap_err(), cause);
    }
}

#[test]
fn no_change_to_a_client_hello_is_answered() {
    let [near, mut far] = sockets();
    Handshake::host(&offers(SHA256, NAMES)[1..]).unwrap().advance(&near).unwrap();
    let mut hello = Vec::new();
    far.read_to_end(&mut hello).unwrap_err();
    // The record's own header is not authenticated.
    for changed in (5..hello.len()).map(Some).chain([None]) {
        let ([mut near, far], mut hello) = (sockets(), hello.clone());
        changed.into_iter().for_each(|index| hello[index] ^= 1 << (index % 8));
        near.write_all(&hello).unwrap();
        _ = controller(SHA256).advance(&far);
        let mut first = [0];
        _ = near.read(&mut first);
        assert_eq!(is_handshake(first[0]), changed.is_none(), "{changed:?}");
    }
}

#[test]
fn a_handshake_reads_only_so_much() {
    let [mut near, far] = sockets();
    // A ClientHello of 60000 bytes, in records of 1000.
    let record = |start: &[u8]| [&[22, 3, 1, 3, 232], start, &vec![0; 1000 - start.len()]].concat();
    near.write_all(&[record(&[1, 0, 0xea, 0x60]), record(&[]).repeat(20)].concat()).unwrap();
    assert_eq!(controller(SHA256).advance(&far).unwrap_err(), HandshakeError::TooLong);
}

#[test]
fn data_comes_whole_however_it_is_cut() {
    let [mut host, mut controller] = layers();
    let data = Vec::from_iter((0..100_000u32).map(|index| (index % 251) as u8));
    for (cut, step) in [(3, 70_000), (1000, 7), (16_406, 16_384), (200_000, 100), (200_000, 200_000)] {
        let sealed = seal(&mut host, &data);
        assert_eq!(sealed.len(), data.len() + 7 * 22, "the records are full");
        assert!(sealed.len() <= sealed_bytes_max(data.len(), 1));
        assert!(sealed.chunks(cut).flat_map(|piece| open(&mut controller, piece, step).0).eq(data.clone()));
        assert_eq!(controller.end_of_stream(), RecordError::Closed);
    }
    let small = Vec::from_iter((0..=255).flat_map(|byte| seal(&mut host, &[byte])));
    assert_eq!(open(&mut controller, &small, 999), ((0..=255).collect(), None));
}

#[test]
fn a_bad_record_gives_no_data_and_ends_the_session() {
    // The header's version is the one field that a receiver must ignore.
    for index in [0, 4, 5, 9, 10, 26] {
        let [mut host, mut controller] = layers();
        let [first, mut second, third] = [b"first", b"other", b"third"].map(|data| seal(&mut host, data));
        second[index] ^= 2;
        let opened = open(&mut controller, &[first, second, third].concat(), 99);
        assert_eq!(opened, (b"first".into(), Some(RecordError::Damaged)), "{index}");
    }
    let [mut host, mut controller] = layers();
    let replayed = seal(&mut host, b"once").repeat(2);
    assert_eq!(open(&mut controller, &replayed, 99), (b"once".into(), Some(RecordError::Damaged)));
}

#[test]
fn the_end_of_a_stream_is_told_from_a_short_record() {
    for length in 1..26 {
        let [mut host, mut controller] = layers();
        assert_eq!(open(&mut controller, &seal(&mut host, b"data")[..length], 99), (Vec::new(), None));
        assert_eq!(controller.end_of_stream(), RecordError::CutShort, "{length}");
    }
    let [mut host, mut controller] = layers();
    let mut sealed = seal(&mut host, b"last");
    host.close(&mut |record| sealed.extend_from_slice(record));
    assert_eq!(open(&mut controller, &sealed, 99), (b"last".into(), Some(RecordError::Closed)));
}

#[test]
fn a_key_is_updated_only_for_a_peer_that_does_so_or_at_the_bound() {
    // The two sequence numbers, in the library's serialisation, go to just below its limit of 2^24.5.
    let aged = |mut session: Session| {
        session.state[12..28].copy_from_slice(&23_726_560u64.to_be_bytes().repeat(2));
        RecordLayer::new(session).unwrap()
    };
    let [mut host, mut controller] = shake_hands(&offers(SHA256, NAMES), SHA256).unwrap().map(aged);
    let key_updates = |from: &mut RecordLayer, to: &mut RecordLayer| {
        let sealed = Vec::from_iter((0..20).flat_map(|_| seal(from, b"data")));
        assert_eq!(open(to, &sealed, 99), (b"data".repeat(20), None));
        (sealed.len() - 20 * (4 + 22)) / (5 + 22)
    };
    assert_eq!(key_updates(&mut controller, &mut host), 0);
    assert_eq!(key_updates(&mut host, &mut controller), 0);
    host.sealed_bytes = records::SAME_KEY_BYTES_MAX + 1;
    assert_eq!(key_updates(&mut host, &mut controller), 1);
    assert_eq!(key_updates(&mut controller, &mut host), 1);
    assert_eq!(key_updates(&mut controller, &mut host), 0);
}

#[test]
fn the_manual_has_the_bound_and_its_margin() {
    let blocks = f64::from(records::SAME_KEY_BYTES_MAX.ilog2() - 4);
    let margin = -57.0 + 2.0 * (blocks - 34.5);
    let manual = include_str!("../../../docs/reference/nvme-tls.md");
    assert!(manual.contains(&format!("up to {} TiB", records::SAME_KEY_BYTES_MAX >> 40)));
    assert!(manual.contains(&format!("from 2^-57 to about 2^{margin}.")));
}

fn seal_as(layer: &mut RecordLayer, content_type: u8, content: &[u8]) -> Vec<u8> {
    let (memory, mut sealed) = (Mapping::anonymous(content.len()).unwrap(), Vec::new());
    memory.span().write(0, content);
    let write = &mut |record: &[u8]| sealed.extend_from_slice(record);
    assert!(layer.driver.send_as(content_type, write, memory.span().first(content.len())));
    sealed
}

#[test]
fn a_record_full_of_key_updates_ends_the_session_however_it_is_cut() {
    // With 22 bytes of overhead, 814 are the most that fit in 4 KiB.
    for (count, error) in [(814, None), (815, Some(RecordError::TooManyEmpty))] {
        for cut in [3, 1000, 5000] {
            let [mut host, mut controller] = layers();
            let sealed = seal_as(&mut host, 22, &[24, 0, 0, 1, 0].repeat(count));
            assert_eq!(sealed.chunks(cut).find_map(|piece| open(&mut controller, piece, 99).1), error);
        }
    }
}

#[test]
fn data_does_not_pay_for_records_with_none() {
    let [mut host, mut controller] = layers();
    // The alert user_canceled is ignored. Its record has 24 bytes, so 170 fit in 4 KiB.
    let mut receive = |count| {
        let pairs =
            (0..count).flat_map(|_| [seal_as(&mut host, 21, &[1, 90]), seal(&mut host, b"x")].concat());
        open(&mut controller, &Vec::from_iter(pairs), 99)
    };
    assert_eq!(receive(170), (vec![b'x'; 170], None));
    assert_eq!(receive(170), (vec![b'x'; 170], None));
    assert_eq!(receive(500), (vec![b'x'; 170], Some(RecordError::TooManyEmpty)));
}
