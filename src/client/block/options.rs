use std::net::SocketAddr;
use std::time::Duration;

use rocewell_wire::nvme::tcp::Digests;

use crate::fabric::{FabricOptions, fabric_setters};
use crate::secret::{Host, TlsKey, host_setters};

/// How to connect. A protocol ignores the options that mean nothing to it.
///
/// ```
/// let options = rocewell::block::Options::new().host("nqn.2026-12.com.example:app1").depth(128);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(super) host: Host,
    pub(super) nsid: Option<u32>,
    pub(super) queues: usize,
    pub(super) depth: usize,
    pub(super) timeout: Duration,
    pub(super) reconnect: Duration,
    pub(super) gateways: Vec<SocketAddr>,
    /// For a [`Disk`](super::Disk), whose requests use its caller's slices.
    pub(super) borrows: bool,
    pub(super) spins: bool,
    pub(super) inline_max: Option<usize>,
    pub(super) digests: Digests,
    pub(super) tls_key: Option<TlsKey>,
    pub(super) shortcuts: bool,
    pub(super) fabric: FabricOptions,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            host: Host::new(),
            nsid: None,
            queues: 1,
            depth: 32,
            timeout: Duration::from_secs(30),
            reconnect: Duration::ZERO,
            gateways: Vec::new(),
            borrows: false,
            spins: false,
            inline_max: None,
            digests: Digests::default(),
            tls_key: None,
            shortcuts: true,
            fabric: FabricOptions::default(),
        }
    }
}

impl Options {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Which of the export's volumes. The default is the one with the lowest NSID.
    pub fn nsid(self, nsid: u32) -> Self {
        Self { nsid: Some(nsid), ..self }
    }

    /// How many queues, which the target spreads over its cores. The default is 1.
    pub fn queues(self, queues: usize) -> Self {
        Self { queues, ..self }
    }

    /// The most requests in flight on each queue. The default is 32, and Rocewell allows 256.
    pub fn depth(self, depth: usize) -> Self {
        Self { depth, ..self }
    }

    /// The longest wait for a step of connecting or for a request, after which the connection fails. The
    /// default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// How long requests may wait for a new connection, once theirs has failed or its gateway has stopped serving the
    /// volume. The default is zero: the session fails with its connection.
    ///
    /// A write is repeated only when the target has said that the first can no longer land. The session fails as
    /// [`DataLost`](crate::ErrorKind::DataLost) if it finds another volume, and so does each flush if a write cache
    /// may have lost its writes.
    pub fn reconnect(self, within: Duration) -> Self {
        Self { reconnect: within, ..self }
    }

    /// One more address at which the URL's export may be served, by the URL's protocol. An NVMe session that
    /// [reconnects](Self::reconnect) also finds them by discovery.
    pub fn gateway(mut self, address: SocketAddr) -> Self {
        self.gateways.push(address);
        self
    }

    /// Whether waiting keeps the CPU busy throughout. By default it sleeps after 200 µs of quiet.
    pub fn spin(self, spins: bool) -> Self {
        Self { spins, ..self }
    }

    /// The longest write to send along with its request, which saves a round trip. The default is the target's
    /// limit, except on [`Provider::Soft`](crate::Provider::Soft) with more than 4 requests in flight, where fetching is faster
    /// for all but a direct session's writes of one packet.
    pub fn inline_max(self, bytes: usize) -> Self {
        Self { inline_max: Some(bytes), ..self }
    }

    /// NVMe/TCP: whether CRC32C protects headers. The default is not.
    pub fn header_digest(self, header: bool) -> Self {
        Self { digests: Digests { header, ..self.digests }, ..self }
    }

    /// NVMe/TCP: whether CRC32C protects data. The default is not.
    pub fn data_digest(self, data: bool) -> Self {
        Self { digests: Digests { data, ..self.digests }, ..self }
    }

    /// NVMe/TCP: use TLS 1.3 with this host's key, and never the clear. The other protocols cannot, and refuse it.
    pub fn tls_key(self, key: TlsKey) -> Self {
        Self { tls_key: Some(key), ..self }
    }

    /// Direct: whether data may travel with its request or its reply, as it does by default. If not, all of it
    /// goes over the data queue pair, and takes a round trip of its own.
    pub fn shortcuts(self, shortcuts: bool) -> Self {
        Self { shortcuts, ..self }
    }

    host_setters!();
    fabric_setters!();
}
