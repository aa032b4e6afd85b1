//! Connecting by blobs.

use std::cell::RefCell;

use rocewell_fabric::handshake::{self, HandshakeError, Preconnection};
use rocewell_fabric::{Endpoint, Incarnation, QueuePair};

use super::Provider;
use super::pair::{CLIENT, OWN, Pair, SERVER};

/// The client's half, and what the server reads in its blob.
fn preconnect<F: Provider>(pair: &mut Pair<F>) -> (Preconnection<F::QueuePair>, Endpoint) {
    let client = pair.client();
    let offer = Preconnection::new(&client.fabric, client.fabric.shared_domain(), client.shape(OWN)).unwrap();
    let endpoint = handshake::read_blob(&offer.blob(), client.address).unwrap();
    (offer, endpoint)
}

fn answer<F: Provider>(
    pair: &mut Pair<F>,
    peer: &Endpoint,
    admit: impl Fn(Incarnation) -> bool,
) -> Result<F::QueuePair, HandshakeError> {
    let server = pair.server();
    handshake::answer(&server.fabric, server.fabric.shared_domain(), server.shape(OWN), peer, admit)
}

pub fn blobs_connect_and_the_result_can_be_destroyed<F: Provider>() {
    let mut pair = Pair::<F>::new();
    let (offer, peer) = preconnect(&mut pair);
    let server = answer(&mut pair, &peer, |_| true).unwrap();
    let answered = handshake::read_blob(&handshake::blob_of(&server), pair.server().address).unwrap();
    assert_eq!(answered, server.endpoint());
    assert_eq!(
        server.incarnation(),
        Some(Incarnation { number: answered.queue_pair_number, psn: peer.first_psn })
    );
    let (client, server) =
        (pair.attach(CLIENT, offer.finish(&answered).unwrap()), pair.attach(SERVER, server));
    pair.ping(client, server);
    assert!(Box::new(pair.close(server)).destroy().is_ok());
}

pub fn a_retired_incarnation_is_passed_over<F: Provider>() {
    let mut pair = Pair::<F>::new();
    let (_offer, peer) = preconnect(&mut pair);
    let refused = RefCell::new(Vec::new());
    let refuse_three = |incarnation| {
        let mut refused = refused.borrow_mut();
        if refused.len() < 3 {
            refused.push(incarnation);
        }
        !refused.contains(&incarnation)
    };
    let taken = answer(&mut pair, &peer, refuse_three).unwrap().incarnation().unwrap();
    assert!(refused.borrow().len() == 3 && !refused.borrow().contains(&taken));
    assert!(matches!(answer(&mut pair, &peer, |_| false), Err(HandshakeError::Retired)));
}

pub fn a_blob_may_not_name_a_third_party<F: Provider>() {
    let (offer, _) = preconnect(&mut Pair::<F>::new());
    let read = handshake::read_blob(&offer.blob(), "203.0.113.77".parse().unwrap());
    assert!(matches!(read, Err(HandshakeError::ThirdParty { .. })));
}
