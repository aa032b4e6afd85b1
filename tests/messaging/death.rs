//! Peers that vanish without a word, and programs that look away.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use hex_simd::AsciiCase;

use crate::local::*;

const OFFER: &str = "OFFER_FOR_THE_VICTIM";

/// Runs itself again as the peer, which takes nothing until it is killed.
#[test]
fn every_send_completes_once_when_the_peer_is_killed() {
    if let Ok(offer) = std::env::var(OFFER) {
        let mut victim = Side::new(4096);
        let (_, answer) = victim.worker.accept(&hex_simd::decode_to_vec(offer).unwrap()).unwrap();
        writeln!(std::io::stderr(), "{}", hex_simd::encode_to_string(answer, AsciiCase::Lower)).unwrap();
        return drop(std::io::stdin().read_line(&mut String::new()));
    }
    let mut side = Side::new(8 << 20);
    let offer = side.worker.offer().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "death::every_send_completes_once_when_the_peer_is_killed"]);
    command.env(OFFER, hex_simd::encode_to_string(offer.bytes(), AsciiCase::Lower));
    let mut victim =
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let answer = BufReader::new(victim.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let endpoint = side.worker.connect(offer, &hex_simd::decode_to_vec(answer).unwrap()).unwrap();

    let message = |index: usize| Message::tagged(0, bytes([100, 9000][index % 2])).synchronous();
    let requests = Vec::from_iter((0..500).map(|index| side.worker.send(endpoint, message(index))));
    let last = side.worker.send(endpoint, Message::active(1, 0, b"").synchronous());
    until([&mut side], |[side]| side.sent() == [(last, None)]);
    side.events.clear();
    let flush = side.worker.flush(endpoint);
    // With nothing on the wire, only a probe can find out.
    side.worker.wait(Duration::from_millis(100));
    victim.kill().and_then(|()| victim.wait()).unwrap();
    until([&mut side], |[side]| side.closed().is_some());
    assert_eq!(
        side.sent(),
        Vec::from_iter(requests.into_iter().map(|request| (request, Some(ErrorKind::Disconnected))))
    );
    assert!(
        matches!(&side.events[500..], [Event::Flushed { request, result: Err(_), .. }, _] if *request == flush)
    );
    assert!(side.memory.buffer(8 << 20).is_ok());
}

#[test]
fn a_worker_that_is_left_alone_still_answers_the_wire() {
    let (mut a, mut b) = (Side::new(1 << 20), Side::new(1 << 20));
    let (endpoint, _) = a.join(&mut b);
    let request = a.worker.send(endpoint, Message::active(1, 0, bytes(500_000)));
    until([&mut a], |[a]| a.sent() == [(request, None)]);
    assert!(b.deliveries().is_empty() && b.worker.progress(&mut b.events) && b.deliveries().len() == 1);
}
