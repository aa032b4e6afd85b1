//! `openssl s_client` between the scripted host and the target. It takes only keys for SHA-256.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rocewell_auth::Psk;
use support::nvme::{Host, Queue, Site, Transport, wait_for};

pub fn client(target: SocketAddr, psk: &Psk) -> Command {
    let mut command = Command::new("openssl");
    command.args(["s_client", "-quiet", "-no_ign_eof", "-connect", &target.to_string()]);
    command.args(["-psk_identity", &psk.identity, "-psk"]);
    command.arg(hex_simd::encode_to_string(&psk.secret, hex_simd::AsciiCase::Lower));
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// Each connection to it gets a client of its own, which ends when either side closes.
pub struct Tunnel {
    /// The scripted host, by way of it.
    pub host: Host,
    messages: PathBuf,
}

impl Tunnel {
    pub fn new(site: &Site, psk: Psk) -> Self {
        Self::with(site, site.address(4420), psk, &["-nocommands"])
    }

    pub fn with(site: &Site, target: SocketAddr, psk: Psk, flags: &'static [&str]) -> Self {
        let listener = TcpListener::bind(site.address(0)).unwrap();
        let address = listener.local_addr().unwrap();
        let messages = site.path(&format!("openssl-{}", address.port()));
        let log = File::options().create(true).append(true).open(&messages).unwrap();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                stream.set_nodelay(true).unwrap();
                let (stream, mut command) = (OwnedFd::from(stream), client(target, &psk));
                command.args(flags).stdin(stream.try_clone().unwrap()).stdout(stream);
                let mut child = command.stderr(log.try_clone().unwrap()).spawn().unwrap();
                std::thread::spawn(move || child.wait());
            }
        });
        Self { host: Host { address, ..Host::new(site, Transport::Tcp) }, messages }
    }

    /// Without `-nocommands`, the client takes "k" as an order to send a KeyUpdate, and "K" to ask for one too.
    pub fn update_key(&self, queue: &mut Queue, order: &str) {
        let count = || fs::read_to_string(&self.messages).unwrap().matches("KEYUPDATE").count();
        let before = count();
        queue.send_bytes(format!("{order}\n").as_bytes());
        wait_for("OpenSSL to update its key", || (count() > before).then_some(()));
    }
}
