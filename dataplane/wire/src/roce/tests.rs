//! The literal packets were captured between two Linux 6.12 Soft-RoCE devices.

use std::net::{IpAddr, SocketAddr};

use super::icrc::Flow;
use super::*;

pub(crate) fn bytes(hex: &str) -> Vec<u8> {
    let digits: Vec<u8> =
        hex.chars().filter_map(|digit| digit.to_digit(16)).map(|digit| digit as u8).collect();
    digits.chunks(2).map(|pair| pair[0] << 4 | pair[1]).collect()
}

fn captured_flow() -> Flow {
    Flow::new("192.0.2.3:52834".parse().unwrap(), "192.0.2.2".parse().unwrap())
}

fn captured() -> [(Vec<u8>, Header, Vec<u8>); 4] {
    let request = |opcode, psn| Header { ack_request: true, ..Header::new(opcode, 0x11, Psn::new(psn)) };
    [
        (
            bytes("1100ffff0000001100dfd158 1f000001 2aa5c34f"),
            Header { msn: 1, ..Header::new(Opcode::ACKNOWLEDGE, 0x11, Psn::new(14_668_120)) },
            vec![],
        ),
        (
            bytes("0c00ffff00000011803fb31b ff2fc280cf1fa400000003e100000400 0d84682b"),
            Header {
                address: 0xff2f_c280_cf1f_a400,
                key: 0x3e1,
                length: 1024,
                ..request(Opcode::READ, 0x3f_b31b)
            },
            vec![],
        ),
        (
            bytes("1700ffff00000011803fb31c 000003e1 01000000000000000100000000000000 7f48f5aa"),
            Header { word: 0x3e1, ..request(Opcode::SEND_ONLY_INVALIDATE, 0x3f_b31c) },
            bytes("01000000000000000100000000000000"),
        ),
        (
            bytes("0400ffff00000011803fb31d 7f00000f200800000200000001000000 624b37a6"),
            request(Opcode::SEND_ONLY, 0x3f_b31d),
            bytes("7f00000f200800000200000001000000"),
        ),
    ]
}

fn emit(header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut packet = vec![0xaa; header.opcode.packet_bytes(payload.len())];
    header.emit(&mut packet, payload.len()).copy_from_slice(payload);
    packet
}

/// The ICRC straight from its definition.
fn defined_icrc(source: SocketAddr, destination: IpAddr, id: u16, packet: &[u8]) -> [u8; 4] {
    let length = |extra: usize| ((packet.len() + extra) as u16).to_be_bytes();
    let ip = match (source.ip(), destination) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let rest = [0x40, 0, 0xff, 17, 0xff, 0xff];
            [&[0x45, 0xff][..], &length(28), &id.to_be_bytes(), &rest, &from.octets(), &to.octets()].concat()
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            [&[0x6f, 0xff, 0xff, 0xff][..], &length(8), &[17, 0xff], &from.octets(), &to.octets()].concat()
        }
        _ => panic!("mixed address families"),
    };
    let udp = [source.port().to_be_bytes(), UDP_PORT.to_be_bytes(), length(8), [0xff; 2]].concat();
    let covered = [&[0xff; 8][..], &ip, &udp, &packet[..4], &[0xff], &packet[5..packet.len() - 4]].concat();
    crc32fast::hash(&covered).to_le_bytes()
}

#[test]
fn captured_packets_parse_and_emit_but_with_migreq_set_as_a_nic_does() {
    for (mut packet, header, payload) in captured() {
        assert_eq!(Header::parse(&packet), Ok((header, &payload[..])));
        let body = packet.len() - ICRC_BYTES;
        packet[1] |= 0x40;
        assert_eq!(emit(&header, &payload)[..body], packet[..body]);
    }
}

#[test]
fn a_congestion_notice_has_becn_and_no_migreq() {
    let packet = emit(&Header::new(Opcode::CONGESTION, 0x118, Psn::new(0)), &CONGESTION_PAYLOAD);
    assert_eq!(packet.len(), 32);
    assert_eq!(packet[..BTH_BYTES], bytes("8100ffff4000011800000000"));
}

#[test]
fn captured_icrcs_verify_without_their_ids_and_no_flipped_bit_does() {
    for (packet, ..) in captured() {
        assert!(captured_flow().verify(&packet, 0));
        for bit in 0..8 * packet.len() {
            let mut damaged = packet.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            // Switches may set the congestion bits of byte 4.
            assert_eq!(captured_flow().verify(&damaged, 0), bit / 8 == 4, "bit {bit}");
        }
    }
}

#[test]
fn icrc_matches_its_definition_at_every_length() {
    let (packet, ..) = &captured()[0];
    let defined =
        defined_icrc("192.0.2.3:52834".parse().unwrap(), "192.0.2.2".parse().unwrap(), 0xa45c, packet);
    assert_eq!(defined, packet[16..]);

    for (source, destination) in [("10.1.2.3:4791", "10.9.8.7"), ("[2001:db8::1]:50000", "2001:db8::2")] {
        let (source, destination) = (source.parse().unwrap(), destination.parse().unwrap());
        let flow = Flow::new(source, destination);
        for length in (16..=PACKET_MAX).step_by(4) {
            let mut packet: Vec<u8> = (0..length).map(|at| (at * 7 + length / 4) as u8).collect();
            let id = (length * 13) as u16;
            flow.seal(&mut packet, id as u8);
            assert_eq!(packet[length - 4..], defined_icrc(source, destination, id & 0xff, &packet));
            let icrc = defined_icrc(source, destination, id, &packet);
            packet[length - 4..].copy_from_slice(&icrc);
            let found = flow.recover_id(&packet, 3);
            assert_eq!(found, Some(if source.is_ipv4() { id } else { 0 }), "length {length}");
        }
    }
}

#[test]
fn every_opcode_round_trips_with_every_padding() {
    for opcode in (0..=255).filter_map(Opcode::from_code) {
        for length in 0..5 {
            let mut header = Header::new(opcode, 0xab_cdef, Psn::new(0xff_fffe));
            if opcode.has_remote() {
                (header.address, header.key, header.length) = (u64::MAX - 1, 2, 3);
            }
            if opcode.has_word() {
                header.word = 0x0102_0304;
            }
            let payload = vec![9; length];
            assert_eq!(Header::parse(&emit(&header, &payload)), Ok((header, &payload[..])));
        }
    }
}

#[test]
fn malformed_packets_name_their_fault() {
    let fault = |hex| Header::parse(&bytes(hex)).unwrap_err();
    assert_eq!(fault("0c00ffff00000011803fb31b 00000000"), ParseError::Truncated);
    assert_eq!(fault("0410ffff00000011803fb31b 00000000"), ParseError::Truncated);
    assert_eq!(fault("0400ffff00000011803fb31b 0000000000"), ParseError::Length(17));
    assert_eq!(fault("0401ffff00000011803fb31b 00000000"), ParseError::Version(1));
    assert_eq!(fault("0400800100000011803fb31b 00000000"), ParseError::Partition(0x8001));
    assert_eq!(fault("1300ffff00000011803fb31b 00000000"), ParseError::Opcode(0x13));
}

#[test]
fn sequence_numbers_wrap() {
    let last = Psn::new(0xff_ffff);
    assert_eq!(last + 3, Psn::new(2));
    assert_eq!((last + 3).since(last), 3);
    assert!(last.precedes(last + 1) && !(last + 1).precedes(last) && !last.precedes(last));
}

#[test]
fn not_ready_timers_follow_the_table() {
    let pauses = [0, 1, 2, 3, 12, 13, 31].map(|code| Syndrome::not_ready(code).not_ready_micros().unwrap());
    assert_eq!(pauses, [655_360, 10, 20, 30, 640, 960, 491_520]);
    assert_eq!(Syndrome::SEQUENCE_ERROR.not_ready_micros(), None);
}
