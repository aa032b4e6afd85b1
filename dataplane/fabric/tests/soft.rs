//! The suite on the soft provider: on loopback, or on the IPv6 addresses after `FABRIC_NETWORK`.

mod suite;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};

use rocewell_fabric::soft::Soft;
use rocewell_wire::roce::UDP_PORT;

impl suite::Provider for Soft {
    const INVALIDATES: bool = true;

    fn address() -> IpAddr {
        static TAKEN: AtomicU32 = AtomicU32::new(0);
        if let Ok(network) = std::env::var("FABRIC_NETWORK") {
            let host = TAKEN.fetch_add(1, Ordering::Relaxed) + 1;
            return Ipv6Addr::from(network.parse::<Ipv6Addr>().unwrap().to_bits() + u128::from(host)).into();
        }
        // Other copies of the tests may be running.
        let random = || IpAddr::from(Ipv4Addr::from(fastrand::u32(0x7f01_0000..0x7fff_0000)));
        let is_free = |address: &IpAddr| UdpSocket::bind((*address, UDP_PORT)).is_ok();
        std::iter::repeat_with(random).take(100).find(is_free).expect("UDP port 4791 is free on loopback")
    }
}

suite::run_on!(Soft);
