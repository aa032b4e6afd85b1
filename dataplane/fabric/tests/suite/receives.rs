//! Own and shared receives, and having too few.

use rocewell_fabric::*;

use super::Provider;
use super::pair::*;

pub fn a_send_waits_for_a_receive<F: Provider>() {
    let mut pair = Pair::<F>::new();
    let (client, server) = pair.connect(OWN);
    let source = pair.client().buffer_with(&pattern(1, 10_000));
    pair.post(client, 1, send_from(source));
    pair.post(client, 2, send(b"second"));
    // Far more than the seven tries of a finite retry count.
    pair.linger();
    assert_eq!((pair.take(client), pair.take(server)), (None, None));
    let (first, second) = (pair.receive(server, 11, 10_000), pair.receive(server, 12, 6));
    assert_eq!([pair.next(server), pair.next(server)], [(11, received(10_000)), (12, received(6))]);
    assert_eq!([pair.next(client), pair.next(client)], [(1, Kind::Done), (2, Kind::Done)]);
    assert!(first.same_bytes(source.span) && second.to_vec() == b"second");
}

/// Far more messages than receives, each of several packets.
pub fn queue_pairs_share_receives<F: Provider>() {
    const LENGTH: usize = 5000;
    const MESSAGES: usize = 40;
    let mut pair = Pair::<F>::new();
    let connections = [(); 3].map(|()| pair.connect(Receives::Shared));
    let buffers = pair.server().share_receives(LENGTH);
    let message = |connection: usize, n: usize| pattern(connection * MESSAGES + n, LENGTH);
    for n in 0..MESSAGES {
        for (connection, (client, _)) in connections.iter().enumerate() {
            let source = pair.client().buffer_with(&message(connection, n));
            pair.post(*client, n as u32, send_from(source));
        }
    }
    let mut arrived = [0; 3];
    while arrived != [MESSAGES; 3] {
        let Completion { tag, id, kind } = pair.until(|pair| pair.server().completions.pop_front());
        let connection = connections.iter().position(|(_, server)| server.tag == tag).unwrap();
        assert_eq!(kind, received(LENGTH));
        assert!(buffers[id as usize].span.to_vec() == message(connection, arrived[connection]));
        arrived[connection] += 1;
        pair.server().worker.post_shared_receive(id, buffers[id as usize]).unwrap();
    }
    for (client, _) in connections {
        (0..MESSAGES as u32).for_each(|id| assert_eq!(pair.next(client), (id, Kind::Done)));
    }
}

pub fn a_message_sent_before_attach_is_not_lost<F: Provider>() {
    let mut pair = Pair::<F>::new();
    let buffers = pair.server().share_receives(8);
    let (client, server) = pair.connect_unattached(Receives::Shared);
    let client = pair.attach(CLIENT, client);
    pair.post(client, 1, send(b"1"));
    pair.post(client, 2, send(b"2"));
    pair.linger();
    assert_eq!(pair.server().completions, []);
    let server = pair.attach(SERVER, server);
    pair.post(client, 3, send(b"3"));
    for expected in *b"123" {
        let (id, kind) = pair.next(server);
        assert_eq!((kind, buffers[id as usize].span.read::<u8>(0)), (received(1), expected));
    }
}

pub fn poll_stays_within_its_vector<F: Provider>() {
    let mut pair = Pair::<F>::new();
    pair.nodes.iter_mut().for_each(|node| node.batch = Vec::with_capacity(1));
    let (client, server) = pair.connect(Receives::Shared);
    pair.server().share_receives(4);
    (0..20).for_each(|id| pair.post(client, id, send(b"fits")));
    for id in 0..20 {
        assert_eq!((pair.next(client), pair.next(server).1), ((id, Kind::Done), received(4)));
    }
    // This takes two completions: the failure, and the receive's return.
    pair.post(client, 20, send(b"does not fit"));
    assert!(matches!(pair.next(server).1, Kind::Failed(_)));
    assert_eq!(pair.until(|pair| pair.server().completions.pop_front()).kind, Kind::Returned);
    pair.close(server);
}
