//! Making endpoints: by offers that the program carries, or through an appliance's direct listener.

use std::fmt;
use std::net::SocketAddr;

use rocewell_engine::Mapping;
use rocewell_fabric::{Access, Local, QueuePair, handshake};
use rocewell_messaging::MessageChannel;
use rocewell_wire::blob::ConnectionBlob;
use rocewell_wire::direct::{ConnectRequest, Reply, Request};
use rocewell_wire::messaging::{self as wire, MESSAGE_MAX};

use super::{Worker, next_serial};
use crate::initiator::{ControlChannel, Patience};
use crate::messaging::peer::{Packets, Peer};
use crate::messaging::{Endpoint, Path};
use crate::{Error, ErrorKind, interrupt};

/// The first half of a connection. Dropping it frees all that it holds.
#[must_use]
pub struct Offer {
    bytes: Vec<u8>,
    queue_pair: Box<dyn QueuePair>,
    packets: Packets,
    worker: u64,
}

impl Offer {
    /// For the other side, by any means. They let whoever has them connect, once.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

impl fmt::Debug for Offer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Offer")
    }
}

impl Worker {
    /// Begins a connection. Give the offer's bytes to the other worker's [`accept`](Self::accept), and its answer
    /// to [`connect`](Self::connect).
    pub fn offer(&mut self) -> Result<Offer, Error> {
        let worker = self.serial;
        self.with(|group, _| {
            let memory = Mapping::anonymous(MessageChannel::BYTES).map_err(Error::of_memory)?;
            let region = group.common.domain.new_region(memory.span(), Access::LOCAL)?;
            let queue_pair = group.common.domain.new_queue_pair(MessageChannel::shape(0))?;
            let blob = ConnectionBlob::parse(&handshake::blob_of(&*queue_pair)).expect("it is ours");
            let bytes = wire::Offer { message_max: MESSAGE_MAX, blob }.encode();
            Ok(Offer { bytes, queue_pair, packets: Packets { region, memory }, worker })
        })
    }

    /// Answers another worker's offer. The answer is for its [`connect`](Self::connect).
    pub fn accept(&mut self, offer: &[u8]) -> Result<(Endpoint, Vec<u8>), Error> {
        let own = self.offer()?;
        let answer = own.bytes.clone();
        Ok((self.connect(own, offer)?, answer))
    }

    /// Finishes a connection that this worker began.
    pub fn connect(&mut self, offer: Offer, answer: &[u8]) -> Result<Endpoint, Error> {
        self.join(offer, answer, None)
    }

    fn join(
        &mut self,
        offer: Offer,
        answer: &[u8],
        control: Option<ControlChannel>,
    ) -> Result<Endpoint, Error> {
        let Offer { mut queue_pair, packets, worker, .. } = offer;
        let answer = wire::Offer::parse(answer)
            .map_err(|error| Error::invalid(format!("the other side's offer is unusable: {error}")))?;
        if worker != self.serial || answer.blob.responder_reads == 0 {
            return Err(Error::invalid("the offer is another worker's, or its answer allows no READ"));
        }
        let ends = [queue_pair.endpoint(), handshake::endpoint_of(&answer.blob)];
        queue_pair.connect(&ends[1]).map_err(Error::of_fabric)?;
        let [(local, mtu), (peer, peer_mtu)] =
            ends.map(|end| (SocketAddr::new(end.address, end.udp_port), end.mtu));
        let path = Path { local, peer, mtu, peer_mtu };
        let endpoints_max = self.options.endpoints_max;
        self.with(|group, _| {
            if let orphaned @ 1.. = group.places_of_orphans()
                && group.peers.len() + orphaned >= endpoints_max
            {
                let cause = "the worker is full of tagged messages from endpoints that have closed; receive them first";
                return Err(Error::new(ErrorKind::Unavailable, cause));
            }
            let full = || Error::new(ErrorKind::Unavailable, "the worker has its most endpoints");
            let slot = group.peers.next_key().ok_or_else(full)?;
            let memory = Local { span: packets.memory.span(), key: packets.region.local_key() };
            let mut channel = MessageChannel::new(memory);
            let (device, endpoint) = (&mut *group.common.device, Endpoint { slot, serial: next_serial() });
            let handle = device.attach_any(queue_pair, slot);
            channel.attach(device, handle);
            device.flush(group.common.now);
            let peer = Peer::new(endpoint, path, channel, packets, answer.message_max.min(MESSAGE_MAX), control);
            _ = group.peers.insert(Box::new(peer));
            Ok(endpoint)
        })
    }

    /// Connects to the echo service of an appliance, at `rpc://IP:PORT` of a direct listener. It blocks.
    pub fn dial(&mut self, url: &str) -> Result<Endpoint, Error> {
        let request = ConnectRequest {
            service: ConnectRequest::RPC.into(),
            host: self.options.host.nqn.clone(),
            ..ConnectRequest::default()
        };
        self.connect_service(crate::url::parse_rpc(url)?, request, |_| {})
    }

    /// `sign` is given the request with its offer.
    pub(crate) fn connect_service(
        &mut self,
        target: SocketAddr,
        mut request: ConnectRequest,
        sign: impl FnOnce(&mut ConnectRequest),
    ) -> Result<Endpoint, Error> {
        let offer = self.offer()?;
        request.offer = offer.bytes.clone();
        sign(&mut request);
        let mut control = ControlChannel::open(target, self.address, self.options.timeout)?;
        control.patience = interrupt::patience();
        if request.service == ConnectRequest::RPC {
            control.authenticate(&request.host, self.options.host.keys()?.as_ref())?;
        }
        control.send(&[Request::Messaging(request)])?;
        let reply = control.receive()?;
        control.patience = Patience::endless();
        match reply {
            Reply::Messaging { offer: answer } => self.join(offer, &answer, Some(control)),
            _ => Err(Error::new(ErrorKind::Protocol, "the listener answered another request")),
        }
    }
}
