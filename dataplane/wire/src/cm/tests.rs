//! The literal datagrams were captured between Linux 6.12's NVMe initiator and its target.

use super::*;
use crate::roce::tests::bytes;

const TRANSACTION: u64 = 0x2_1c34_5e44;
const HOST: u32 = 0x445e_341c;
const TARGET: u32 = 0x158c_2b4f;

fn padded(hex: &str, length: usize) -> Vec<u8> {
    let mut padded = bytes(hex);
    padded.resize(length, 0);
    padded
}

fn mad(attribute: &str, data: &str) -> Vec<u8> {
    padded(&format!("0107020300000000 000000021c345e44 {attribute}000000000000 {data}"), MAD_BYTES)
}

fn captured_request() -> Vec<u8> {
    let data = "445e341c00000000 0000000001061144 505400fffe123456 0000000000000000 00001180 00000000 000000a1
        3fb31ba7 ffff57f0 ffffffff 00000000000000000000ffffc0000202 00000000000000000000ffffc0000203
        cce51000 00400088 0000000000000000000000000000000000000000000000000000000000000000000000000000000000000000
        0040ed53 000000000000000000000000c0000202 000000000000000000000000c0000203 0000000020001f00";
    mad("0010", data)
}

#[test]
fn request_parses_and_emits() {
    let private = padded("0000000020001f00", REQUEST_PRIVATE_BYTES);
    let side = Side {
        guid: 0x5054_00ff_fe12_3456,
        qpn: 0x11,
        first_psn: Psn::new(0x3f_b31b),
        responder_resources: 128,
        initiator_depth: 0,
    };
    let request = Request {
        side,
        source: "192.0.2.2:60755".parse().unwrap(),
        destination: "192.0.2.3:4420".parse().unwrap(),
        mtu: 4096,
        response_timeout: 20,
        ack_timeout: 17,
        retries: 15,
        private: &private,
    };
    let message =
        Message { transaction: TRANSACTION, sender: HOST, receiver: 0, body: Body::Request(request) };
    let mut captured = captured_request();
    assert_eq!(Message::parse(&captured), Ok(message));
    let mut from_a_nic = captured.clone();
    from_a_nic[HEADER_BYTES + 6..][..2].copy_from_slice(&[0x15, 0xb3]);
    assert_eq!(Message::parse(&from_a_nic), Ok(message), "with a vendor's id");
    // We ask for no end-to-end flow control and choose no flow label.
    captured[HEADER_BYTES + 43] &= !1;
    captured[HEADER_BYTES + 88..][..3].fill(0);
    assert_eq!(message.emit()[..], captured);

    let (source, destination) = ("[2001:db8::1]:1".parse().unwrap(), "[2001:db8::2]:2".parse().unwrap());
    let message =
        Message { body: Body::Request(Request { source, destination, mtu: 256, ..request }), ..message };
    assert_eq!(Message::parse(&message.emit()), Ok(message));
}

#[test]
fn reply_parses_and_emits() {
    let mut captured = mad(
        "0013",
        "158c2b4f445e341c 00000000 00001100 00000000 dfd15800 008079e0 505400fffe123457 00002000",
    );
    let side = Side {
        guid: 0x5054_00ff_fe12_3457,
        qpn: 0x11,
        first_psn: Psn::new(0xdf_d158),
        responder_resources: 0,
        initiator_depth: 128,
    };
    let body = Body::Reply { side, private: &padded("00002000", REPLY_PRIVATE_BYTES) };
    let message = Message { transaction: TRANSACTION, sender: TARGET, receiver: HOST, body };
    assert_eq!(Message::parse(&captured), Ok(message));
    captured[HEADER_BYTES + 26] &= !1;
    assert_eq!(message.emit()[..], captured);
}

#[test]
fn short_messages_parse_and_emit() {
    let private = padded("0102", REJECT_PRIVATE_BYTES);
    let reject =
        Body::Reject { about: About::Request, reason: Reason::CONSUMER, guid: None, private: &private };
    let timeout = Body::Reject {
        about: About::Other,
        reason: Reason::TIMEOUT,
        guid: Some(0x5054_00ff_fe12_3456),
        private: &private,
    };
    // The last three are written from the specification.
    for (attribute, data, body) in [
        ("0014", String::new(), Body::ReadyToUse),
        ("0015", "00001100".into(), Body::DisconnectRequest { qpn: 0x11 }),
        ("0016", String::new(), Body::DisconnectReply),
        ("0011", "40c0".into(), Body::Wait { about: About::Reply, timeout: 24 }),
        ("0012", format!("0000001c {} 0102", "00".repeat(72)), reject),
        ("0012", format!("80100004 505400fffe123456 {} 0102", "00".repeat(64)), timeout),
    ] {
        let literal = mad(attribute, &format!("445e341c158c2b4f {data}"));
        let message = Message { transaction: TRANSACTION, sender: HOST, receiver: TARGET, body };
        assert_eq!(Message::parse(&literal), Ok(message));
        assert_eq!(message.emit()[..], literal);
    }
}

#[test]
fn unservable_requests_give_the_reason_to_reject_with() {
    for (at, byte, reason) in [
        (13, 0x11, Reason::INVALID_SERVICE),
        (43, 0xa3, Reason::INVALID_TRANSPORT),
        (50, 0x67, Reason::INVALID_MTU),
        (141, 0x50, Reason::UNSUPPORTED),
    ] {
        let mut request = captured_request();
        request[HEADER_BYTES + at] = byte;
        let expected = ParseError::Unservable { transaction: TRANSACTION, sender: HOST, reason };
        assert_eq!(Message::parse(&request), Err(expected));
    }
    assert_eq!(Message::parse(&[0; 12]), Err(ParseError::Length(12)));
    assert_eq!(Message::parse(&[0; MAD_BYTES]), Err(ParseError::Class));
    assert_eq!(Message::parse(&mad("0019", "")), Err(ParseError::Attribute(0x19)));
}
