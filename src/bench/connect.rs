//! From the command line to a session, a bucket or a node.

use rocewell::block::{Options, Protocol, Session, Url};
use rocewell::object::{self, Bucket};
use rocewell::rpc::{self, Node};
use rocewell::{Memory, messaging};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Arguments, Result};
use crate::arrow::provider;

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
    let options = object_options(arguments)?.require_rdma(url.wants_rdma());
    let memory = Memory::new(arguments.in_flight() * arguments.size.0 as usize)?;
    Ok((Bucket::open(&url.to_string(), &memory, &options)?, memory))
}

pub fn object_options(arguments: &Arguments) -> Result<object::Options> {
    let options =
        object::Options::from_env()?.timeout(arguments.timeout).provider(provider(arguments.provider));
    let options = with(options, arguments.source, object::Options::source);
    let options = with(options, arguments.ca_bundle.clone(), object::Options::ca_bundle);
    Ok(with(options, arguments.mtu, object::Options::mtu_max))
}

/// Each queue is a peer of the node's.
pub fn open_node(arguments: &Arguments, url: rpc::Url, memory: &Memory) -> Result<Node> {
    let options = messaging::Options::new()
        .host(arguments.hostnqn.as_str())
        .timeout(arguments.timeout)
        .spin(arguments.cpu.is_some())
        .endpoints_max(2 * arguments.queues() + 64)
        .provider(provider(arguments.provider));
    let options = with(options, arguments.secret.clone(), messaging::Options::secret);
    let options = with(options, arguments.controller_secret.clone(), messaging::Options::controller_secret);
    let options = with(options, arguments.source, messaging::Options::source);
    let options = with(options, arguments.mtu, messaging::Options::mtu_max);
    let mut node = Node::open(url.address().ip(), memory, &options)?;
    node.set_peers(arguments.queues());
    let urls = [url].into_iter().chain(arguments.rpc.peers.iter().copied());
    for (peer, url) in (0..arguments.queues()).zip(urls.cycle()) {
        node.dial(peer, &url.to_string())?;
    }
    Ok(node)
}

fn with<O, T>(options: O, value: Option<T>, set: fn(O, T) -> O) -> O {
    value.into_iter().fold(options, set)
}

fn options(arguments: &Arguments) -> Options {
    let options = with(Options::new(), arguments.secret.clone(), Options::secret);
    let options = with(options, arguments.controller_secret.clone(), Options::controller_secret)
        .host(arguments.hostnqn.as_str())
        .queues(arguments.queues() + usize::from(arguments.idle_queues))
        .depth(arguments.depth.into())
        .timeout(arguments.timeout)
        .spin(arguments.cpu.is_some())
        .header_digest(arguments.header_digest)
        .data_digest(arguments.data_digest)
        .shortcuts(!arguments.no_shortcuts)
        .provider(provider(arguments.provider));
    let tls_key =
        arguments.tls_key.clone().map(|key| if arguments.tls_key_compat { key.compat() } else { key });
    let options = with(options, tls_key, Options::tls_key);
    let options = with(options, arguments.nsid, Options::nsid);
    let options = with(options, arguments.source, Options::source);
    let options = with(options, arguments.mtu, Options::mtu_max);
    with(options, arguments.in_capsule.map(|size| size.0 as usize), Options::inline_max)
}

fn allow_many_sockets() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, so does creating a socket beyond the old limit, which says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
