//! Requests that cannot be met get an error, and harm nothing.

use rocewell_fabric::*;

use super::Provider;
use super::connections::{bind, call, offer, request};
use super::pair::*;

pub fn full_queues_refuse_more<F: Provider>() {
    let mut pair = Pair::<F>::new();
    let (client, server) = pair.connect(OWN);
    let spare = pair.server().buffer(8);
    pair.server().share_receives(8);
    assert_eq!(pair.server().worker.post_shared_receive(99, spare), Err(PostError::Full));
    for _ in 0..3 {
        for id in 0..DEPTH {
            pair.receive(server, id, 8);
            pair.try_post(client, Work { id, operation: send(b"x"), signalled: id == DEPTH - 1 }).unwrap();
        }
        assert_eq!(pair.server().worker.post_receive(server.handle, 99, spare), Err(PostError::Full));
        let one_more = Work { id: 99, operation: send(b"x"), signalled: true };
        assert_eq!(pair.try_post(client, one_more), Err(PostError::Full));
        assert_eq!(pair.next(client), (DEPTH - 1, Kind::Done));
        (0..DEPTH).for_each(|id| assert_eq!(pair.next(server), (id, received(1))));
    }
}

pub fn queue_pairs_are_limited_and_come_back<F: Provider>() {
    let mut pair = Pair::<F>::with(|options| F::open(&Options { queue_pairs_max: 2, ..options.clone() }));
    let node = pair.server();
    let (first, _second) = (node.create(OWN), node.create(Receives::Shared));
    let third = || node.fabric.create_queue_pair(node.fabric.shared_domain(), node.shape(OWN));
    assert!(matches!(third(), Err(FabricError::Limit(_))));
    drop(first);
    assert!(third().is_ok());
}

pub fn impossible_queue_pairs_are_refused<F: Provider>() {
    let fabric = F::open(&Options { shared_receives: 4, ..Options::new(F::address()) }).unwrap().fabric;
    let (shared, other) = (fabric.shared_domain(), &fabric.create_domain().unwrap());
    let fine = QueuePairShape { worker: 0, send_depth: 4, receives: Receives::Shared };
    assert!(fabric.create_queue_pair(shared, fine).is_ok());
    for (domain, shape) in [
        (other, fine),
        (shared, QueuePairShape { worker: 1, ..fine }),
        (shared, QueuePairShape { send_depth: u32::MAX, ..fine }),
        (shared, QueuePairShape { receives: Receives::Own(u32::MAX), ..fine }),
    ] {
        let result = fabric.create_queue_pair(domain, shape);
        assert!(matches!(result, Err(FabricError::Invalid(_) | FabricError::Limit(_))), "{shape:?}");
    }
    let unshared = F::open(&Options::new(F::address())).unwrap().fabric;
    assert!(matches!(
        unshared.create_queue_pair(unshared.shared_domain(), fine),
        Err(FabricError::Invalid(_))
    ));
}

pub fn a_malformed_endpoint_is_refused<F: Provider>() {
    let mut pair = Pair::<F>::new();
    let (mut client, mut server) = (pair.client().create(OWN), pair.server().create(OWN));
    let good = server.endpoint();
    let other_version = if good.address.is_ipv4() { "::1" } else { "127.0.0.1" };
    for bad in [
        Endpoint { mtu: 0, ..good },
        Endpoint { mtu: 1000, ..good },
        Endpoint { udp_port: 53, ..good },
        Endpoint { udp_port: 50_000, is_soft: false, ..good },
        Endpoint { queue_pair_number: 1, ..good },
        Endpoint { queue_pair_number: 1 << 24, ..good },
        Endpoint { first_psn: 1 << 24, ..good },
        Endpoint { address: other_version.parse().unwrap(), ..good },
    ] {
        assert!(matches!(client.connect(&bad), Err(FabricError::Invalid(_))), "{bad:?}");
    }
    client.connect(&good).unwrap();
    assert!(matches!(client.connect(&good), Err(FabricError::Invalid(_))));
    server.connect(&client.endpoint()).unwrap();
    let (client, server) = (pair.attach(CLIENT, client), pair.attach(SERVER, server));
    pair.ping(client, server);
}

pub fn long_private_data_is_refused<F: Provider>() {
    let mut pair = Pair::<F>::new();
    let (listener, queue_pair) = (pair.listen(), pair.client().create(OWN));
    let result = pair.client().manager.connect(listener, &queue_pair, &offer(&[1; 57]));
    assert!(matches!(result, Err(FabricError::Invalid(_))));

    let _calling = call(&mut pair, listener, &offer(&[]));
    let (id, queue_pair) = (request(&mut pair).0, pair.server().create(OWN));
    assert!(matches!(pair.server().manager.accept(id, &[]), Err(FabricError::Invalid(_))), "it is not bound");
    bind(&mut pair, SERVER, id, queue_pair);
    assert!(matches!(pair.server().manager.accept(id, &[1; 197]), Err(FabricError::Invalid(_))));
    pair.server().manager.accept(id, &[]).unwrap();
}

pub fn an_address_that_is_not_ours_is_unavailable<F: Provider>() {
    let result = F::open(&Options::new("203.0.113.77".parse().unwrap()));
    assert!(matches!(result, Err(FabricError::Unavailable(reason)) if reason.contains("203.0.113.77")));
}
