//! Tag matching and ordering against a model, with two senders and messages of both kinds.

use std::collections::BTreeMap;

use crate::local::*;

#[derive(Clone, Debug, PartialEq)]
struct Sent {
    from: Endpoint,
    tag: u64,
    data: Vec<u8>,
}

/// Both lists are oldest first.
#[derive(Default)]
struct Model {
    early: Vec<Sent>,
    posted: Vec<(Request, u64, u64)>,
    matched: BTreeMap<Request, Sent>,
}

impl Model {
    fn find(&self, tag: u64, mask: u64) -> Option<usize> {
        self.early.iter().position(|sent| sent.tag & mask == tag & mask)
    }

    fn arrive(&mut self, sent: Sent) {
        match self.posted.iter().position(|(_, tag, mask)| sent.tag & mask == tag & mask) {
            Some(index) => drop(self.matched.insert(self.posted.remove(index).0, sent)),
            None => self.early.push(sent),
        }
    }

    fn post(&mut self, request: Request, tag: u64, mask: u64) {
        match self.find(tag, mask) {
            Some(index) => drop(self.matched.insert(request, self.early.remove(index))),
            None => self.posted.push((request, tag, mask)),
        }
    }
}

fn play(seed: u64) {
    const ROOM: usize = 6000;
    let (mut rng, mut model, mut receiver) =
        (fastrand::Rng::with_seed(seed), Model::default(), Side::new(4 << 20));
    let mut senders = [Side::new(4 << 20), Side::new(4 << 20)];
    let endpoints = senders.each_mut().map(|sender| sender.join(&mut receiver));
    let (mut claims, memory, mut sends) = (Vec::new(), receiver.memory.clone(), 0);
    // Few bits, at both ends of the word, so that many match.
    let word = |rng: &mut fastrand::Rng| rng.u64(..) & (3 << 62 | 3);
    for _ in 0..300 {
        let (tag, mask) = (word(&mut rng), if rng.u8(..4) == 0 { EXACTLY } else { word(&mut rng) });
        let expected = model
            .find(tag, mask)
            .map(|index| &model.early[index])
            .map(|sent| (sent.from, sent.tag, sent.data.len()));
        let describe = |envelope: Envelope| (envelope.endpoint, envelope.tag, envelope.length);
        match rng.u8(..10) {
            0 | 1 => {
                let index = rng.usize(..2);
                let (sender, (endpoint, from)) = (&mut senders[index], endpoints[index]);
                for _ in 0..rng.u8(1..5) {
                    let sent = Sent {
                        from,
                        tag: word(&mut rng),
                        data: bytes([8, 16, EAGER_MAX, ROOM][rng.usize(..4)]),
                    };
                    let message = Message::tagged(sent.tag, &sent.data[..]);
                    sender.worker.send(endpoint, if rng.bool() { message.synchronous() } else { message });
                    model.arrive(sent);
                    sends += 1;
                }
                barrier(sender, endpoint, &mut receiver);
                sends += 1;
            }
            2..6 => model.post(receiver.worker.receive(tag, mask, memory.buffer(ROOM).unwrap()), tag, mask),
            6 => assert_eq!(receiver.worker.probe(tag, mask).map(describe), expected, "seed {seed}"),
            7 => {
                let claim = receiver.worker.claim(tag, mask);
                assert_eq!(claim.as_ref().map(|claim| describe(claim.envelope())), expected, "seed {seed}");
                claims.extend(claim.zip(model.find(tag, mask).map(|index| model.early.remove(index))));
            }
            8 if !model.posted.is_empty() => {
                let (request, ..) = model.posted.remove(rng.usize(..model.posted.len()));
                assert!(receiver.worker.cancel(request).is_some(), "seed {seed}");
            }
            _ => model.matched.keys().for_each(|request| assert!(receiver.worker.cancel(*request).is_none())),
        }
    }
    rng.shuffle(&mut claims);
    for (claim, sent) in claims {
        model.matched.insert(receiver.worker.receive_claimed(claim, memory.buffer(ROOM).unwrap()), sent);
    }
    while !model.early.is_empty() {
        model.post(receiver.worker.receive(0, ANY, memory.buffer(ROOM).unwrap()), 0, ANY);
    }
    let [first, second] = &mut senders;
    until([first, second, &mut receiver], |[first, second, receiver]| {
        receiver.events.len() >= model.matched.len() && first.events.len() + second.events.len() == sends
    });
    for event in receiver.events.drain(..) {
        let Event::Received { request, buffer, result: Ok(got), .. } = event else {
            panic!("seed {seed}: {event:?}")
        };
        let got = Sent { from: got.endpoint, tag: got.tag, data: buffer[..got.length].to_vec() };
        assert!(model.matched.remove(&request) == Some(got), "seed {seed}: {request:?} got another message");
    }
    assert!(senders.iter().flat_map(Side::sent).all(|(_, error)| error.is_none()), "seed {seed}");
}

#[test]
fn receives_probes_and_claims_get_what_the_model_says() {
    (0..if std::env::var_os("FABRIC_ADDRESS").is_some() { 2 } else { 40 }).for_each(play);
}
