//! The network between a host and the target. It records all that crosses it, and can spoil what the host sends.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use support::nvme::Site;

/// For the next record from the host, on any connection.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    FlipBit,
    /// Half of it arrives, and the connection is closed.
    CutShort,
    Replay,
    /// A PDU in the clear takes its place.
    Downgrade,
    /// It arrives in one piece with so many more.
    Gather(usize),
}

#[derive(Default)]
struct Shared {
    capture: Vec<u8>,
    fault: Option<Fault>,
}

pub struct Tap {
    pub address: SocketAddr,
    shared: Arc<Mutex<Shared>>,
}

impl Tap {
    pub fn new(site: &Site) -> Self {
        let (listener, target) = (TcpListener::bind(site.address(0)).unwrap(), site.address(4420));
        let tap = Self { address: listener.local_addr().unwrap(), shared: Arc::default() };
        let shared = tap.shared.clone();
        std::thread::spawn(move || {
            for host in listener.incoming().flatten() {
                let target = TcpStream::connect(target).unwrap();
                for (from, to, is_hosts) in [(&host, &target, true), (&target, &host, false)] {
                    let (from, to, shared) =
                        (from.try_clone().unwrap(), to.try_clone().unwrap(), shared.clone());
                    to.set_nodelay(true).unwrap();
                    std::thread::spawn(move || {
                        while pass_record(&from, &to, is_hosts, &shared).is_some() {}
                        to.shutdown(Shutdown::Write)
                    });
                }
            }
        });
        tap
    }

    pub fn spoil(&self, fault: Fault) {
        self.shared.lock().unwrap().fault = Some(fault);
    }

    pub fn capture(&self) -> Vec<u8> {
        self.shared.lock().unwrap().capture.clone()
    }
}

fn read_record(mut from: &TcpStream) -> Option<Vec<u8>> {
    let mut record = vec![0; 5];
    from.read_exact(&mut record).ok()?;
    record.resize(5 + usize::from(u16::from_be_bytes([record[3], record[4]])), 0);
    from.read_exact(&mut record[5..]).ok().map(|()| record)
}

fn pass_record(from: &TcpStream, mut to: &TcpStream, is_hosts: bool, shared: &Mutex<Shared>) -> Option<()> {
    let mut bytes = read_record(from)?;
    shared.lock().unwrap().capture.extend(&bytes);
    let fault = shared.lock().unwrap().fault.take_if(|_| is_hosts);
    match fault {
        None => {}
        Some(Fault::FlipBit) => bytes[40] ^= 1,
        Some(Fault::CutShort) => return to.write_all(&bytes[..bytes.len() / 2]).ok().and(None),
        Some(Fault::Replay) => bytes = bytes.repeat(2),
        Some(Fault::Downgrade) => bytes = [&[4, 0, 72, 0, 72, 0, 0, 0][..], &[0; 64]].concat(),
        Some(Fault::Gather(count)) => {
            for _ in 0..count {
                bytes.extend(read_record(from)?);
            }
        }
    }
    to.write_all(&bytes).ok()
}
