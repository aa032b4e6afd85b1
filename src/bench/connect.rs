//! From the command line to a session, a bucket or a node.

use rocewell::Memory;
use rocewell::block::{Options, Protocol, Session, Url};
use rocewell::object::{self, Bucket};
use rocewell::rpc::{self, Node};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Arguments, Result};
use crate::connection::with;

/// The memory has a buffer for each operation in flight.
pub fn connect(arguments: &Arguments, url: &Url) -> Result<(Session, Memory)> {
    if url.protocol() == Protocol::NvmeTcp {
        allow_many_sockets();
    }
    let memory = Memory::new(arguments.in_flight() * arguments.size.0 as usize)?;
    Ok((Session::connect(&url.to_string(), &memory, &options(arguments))?, memory))
}

/// RDMA is required if the URL asks for it, or a figure could be HTTP's.
pub fn open_bucket(arguments: &Arguments, url: &object::Url) -> Result<(Bucket, Memory)> {
    let options = arguments.connection.object_options()?.require_rdma(url.wants_rdma());
    let memory = Memory::new(arguments.in_flight() * arguments.size.0 as usize)?;
    Ok((Bucket::open(&url.to_string(), &memory, &options)?, memory))
}

/// Each queue is a peer of the node's.
pub fn open_node(arguments: &Arguments, url: rpc::Url, memory: &Memory) -> Result<Node> {
    let options = arguments
        .connection
        .messaging_options()
        .spin(arguments.cpu.is_some())
        .endpoints_max(2 * arguments.queues() + 64);
    let mut node = Node::open(url.address().ip(), memory, &options)?;
    node.set_peers(arguments.queues());
    let urls = [url].into_iter().chain(arguments.rpc.peers.iter().copied());
    for (peer, url) in (0..arguments.queues()).zip(urls.cycle()) {
        node.dial(peer, &url.to_string())?;
    }
    Ok(node)
}

fn options(arguments: &Arguments) -> Options {
    let options = arguments
        .connection
        .block_options()
        .queues(arguments.queues() + usize::from(arguments.idle_queues))
        .depth(arguments.depth.into())
        .spin(arguments.cpu.is_some())
        .header_digest(arguments.header_digest)
        .data_digest(arguments.data_digest)
        .shortcuts(!arguments.no_shortcuts);
    with(options, arguments.in_capsule.map(|size| size.0 as usize), Options::inline_max)
}

fn allow_many_sockets() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, so does creating a socket beyond the old limit, which says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
