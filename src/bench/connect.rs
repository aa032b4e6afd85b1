//! From the command line to a session.

use rocewell::block::{Options, Protocol, Session};
use rocewell::{Memory, Provider};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::{Arguments, Error};

/// The memory has a buffer for each operation in flight.
pub fn connect(arguments: &Arguments) -> Result<(Session, Memory), Error> {
    if arguments.url.protocol() == Protocol::NvmeTcp {
        allow_many_sockets();
    }
    let memory = Memory::new(arguments.in_flight() * arguments.size.0 as usize)?;
    Ok((Session::connect(&arguments.url.to_string(), &memory, &options(arguments))?, memory))
}

fn options(arguments: &Arguments) -> Options {
    fn with<T>(options: Options, value: Option<T>, set: fn(Options, T) -> Options) -> Options {
        value.into_iter().fold(options, set)
    }
    let options = Options::new()
        .host(arguments.hostnqn.as_str())
        .queues(arguments.queues() + usize::from(arguments.idle_queues))
        .depth(arguments.depth.into())
        .timeout(arguments.timeout)
        .spin(arguments.cpu.is_some())
        .header_digest(arguments.header_digest)
        .data_digest(arguments.data_digest)
        .shortcuts(!arguments.no_shortcuts)
        .provider(match arguments.provider {
            rocewell_config::Provider::Auto => Provider::Auto,
            rocewell_config::Provider::Verbs => Provider::Verbs,
            rocewell_config::Provider::Soft => Provider::Soft,
        });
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
