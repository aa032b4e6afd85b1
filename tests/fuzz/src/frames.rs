//! What comes on a direct listener, in a blob, in an Arrow stream or as a proof. What decodes encodes to the same.

use rocewell_auth::{AuthError, Authenticator, Names, prove};
use rocewell_wire::blob::{ConnectionBlob, MemoryBlob};
use rocewell_wire::direct::{
    ConnectRequest, FrameIds, Hello, Init, LENGTH_BYTES, QueuePairEnd, Reply, Request, Role,
};
use rocewell_wire::{arrow, messaging};

use crate::keys::keys;

pub fn run(input: &[u8]) {
    if let (envelope, Ok(request)) = Request::decode(input) {
        assert_eq!(Request::decode(&request.encode(envelope)[LENGTH_BYTES..]), (envelope, Ok(request)));
    }
    // An error's text is cut to fit a frame.
    if let (envelope, Ok(reply)) = Reply::decode(&input[..input.len().min(4096)]) {
        assert_eq!(Reply::decode(&reply.encode(envelope)[LENGTH_BYTES..]), (envelope, Ok(reply)));
    }
    _ = (ConnectionBlob::parse(input), MemoryBlob::parse(input));
    if let Ok(offer) = messaging::Offer::parse(input) {
        assert_eq!(messaging::Offer::parse(&offer.encode()).unwrap().encode(), offer.encode());
    }
    _ = (arrow::parse_metadata(input), arrow::parse_addresses(input));
    _ = (arrow::footer_blocks(input), arrow::Ticket::parse(input));
    if let Ok(header) = arrow::Header::parse(input) {
        assert!(
            header
                .buffers
                .iter()
                .all(|buffer| buffer.start <= buffer.end && buffer.end <= header.body_length)
        );
    }
    no_proof_without_the_key(input);
}

fn no_proof_without_the_key(input: &[u8]) {
    // Only what begins as a message does is worth the random numbers.
    if !matches!(input, [0 | 1, _, 0, 0, ..]) {
        return;
    }
    let (keys, names) = (keys(), Names::direct("host"));
    let (mut authenticator, (first, second)) =
        (Authenticator::new(names), input.split_at(input.len().min(72)));
    for message in [first, second] {
        assert_ne!(authenticator.handle_message(message, &keys).outcome, Some(Ok(())));
    }
    let two_way = rocewell_auth::Keys { controller: Some(rocewell_auth::Key::random()), ..keys };
    let mut answers = [input, second].into_iter();
    let outcome = prove::<AuthError>(&two_way, names, |sent, _| {
        let mut answer = answers.next().unwrap_or_default().to_vec();
        answer.get_mut(4..6).into_iter().for_each(|transaction| transaction.copy_from_slice(&sent[4..6]));
        Ok(answer)
    });
    assert!(outcome.is_err());
}

pub fn seeds() -> Vec<Vec<u8>> {
    let requests = [
        Request::Hello(Hello {
            features: 1,
            nsid: 1,
            export: "e".into(),
            host: "h".into(),
            claim: Some(rocewell_wire::claim::Claim::from_words([1; 5])),
        }),
        Request::Messaging(ConnectRequest::default()),
        Request::Authenticate { host: "h".into(), message: vec![0; 8] },
        Request::Init(Init { task_count: 1, core_count: 1, memory: vec![0; 8] }),
        Request::Connect(QueuePairEnd { context: 0, role: Role::Data, blob: vec![0; 8] }),
    ];
    let mut negotiate = vec![0; 72];
    negotiate[7..13].copy_from_slice(&[1, 1, 0, 1, 1, 1]);
    let reply = [&[1, 2, 0, 0, 0, 0, 32][..], &[0; 73]].concat();
    let frames = requests.iter().map(|request| request.encode(FrameIds::default())[LENGTH_BYTES..].to_vec());
    frames.chain([[negotiate, reply].concat()]).collect()
}
