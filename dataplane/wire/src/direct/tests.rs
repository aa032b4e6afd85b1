use zerocopy::{FromBytes, IntoBytes};

use super::*;

const ENVELOPE: FrameIds = FrameIds { message_id: 1, correlation_id: 7 };

fn hex(text: &str) -> Vec<u8> {
    let digits = text.replace(' ', "");
    (0..digits.len()).step_by(2).map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap()).collect()
}

fn requests() -> [(Request, &'static str); 7] {
    let hello = Hello { features: 3, nsid: 2, export: "a".into(), host: "bc".into(), claim: None };
    [
        (Request::Hello(hello), "00000101|00000001 00000003 00000002 00000001 61 00000002 6263"),
        (Request::Query, "00000001|"),
        (
            Request::Init(Init { task_count: 64, core_count: 2, memory: vec![0xab] }),
            "00000003|00000040 00000001 00000002 00000001 ab",
        ),
        (
            Request::Connect(QueuePairEnd { context: 5, role: Role::Control, blob: vec![0xcd] }),
            "00000005|00000005 00000001 00000001 cd",
        ),
        (Request::Start, "00000007|"),
        (Request::Stop, "00000009|"),
        (Request::Shutdown, "0000000b|"),
    ]
}

/// From a type and a payload.
fn frame(text: &str) -> Vec<u8> {
    let body = hex(&text.replace('|', "00000001 00000007"));
    [&(body.len() as u32).to_be_bytes()[..], &body].concat()
}

#[test]
fn requests_are_laid_out_as_specified() {
    for (request, text) in requests() {
        assert_eq!(request.encode(ENVELOPE), frame(text));
        assert_eq!(Request::decode(&frame(text)[4..]), (ENVELOPE, Ok(request)));
    }
}

#[test]
fn a_claim_follows_a_hello_and_other_bytes_there_are_ignored() {
    let claim = Some(crate::claim::Claim { session: [1, 2, 3, 4], generation: 5 });
    let hello = |claim| {
        Request::Hello(Hello { features: 0, nsid: 0, export: String::new(), host: String::new(), claim })
    };
    let text = "00000101|00000001 00000000 00000000 00000000 00000000 5257434c 00000001 00000002 00000003 00000004 00000005";
    assert_eq!(hello(claim).encode(ENVELOPE), frame(text));
    assert_eq!(Request::decode(&frame(text)[4..]).1, Ok(hello(claim)));
    assert_eq!(Request::decode(&frame(&text.replace("5257", "0000"))[4..]).1, Ok(hello(None)));
}

#[test]
fn replies_are_laid_out_as_specified() {
    let welcome = HelloReply {
        features: 2,
        nsid: 3,
        is_read_only: true,
        transfer_max: 4,
        inline_max: 5,
        task_count_max: 6,
        core_count_max: 7,
        granted: None,
    };
    for (reply, text) in [
        (Reply::Error { code: Code::UNEXPECTED, text: "no".into() }, "00000000|00000016 00000002 6e6f"),
        (
            Reply::Hello(welcome),
            "00000102|00000001 00000002 00000003 00000001 00000004 00000005 00000006 00000007",
        ),
        (
            Reply::Hello(HelloReply {
                granted: Some(Granted { instance: 8, has_cache: true, uuid: 0x0a0b_u128.to_be_bytes() }),
                ..welcome
            }),
            "00000102|00000001 00000002 00000003 00000001 00000004 00000005 00000006 00000007 \
             5257434c 00000008 00000001 00000000 00000000 00000000 00000a0b",
        ),
        (Reply::Query { size: 1 << 32 | 0x80000, block_size: 4096 }, "00000002|00000001 00080000 00001000"),
        (Reply::Init, "00000004|"),
        (
            Reply::Connect(QueuePairEnd { context: 0, role: Role::Data, blob: vec![1] }),
            "00000006|00000000 00000000 00000001 01",
        ),
        (Reply::Start, "00000008|"),
        (Reply::Stop, "0000000a|"),
        (Reply::Shutdown, "0000000c|"),
    ] {
        assert_eq!(reply.encode(ENVELOPE), frame(text));
        assert_eq!(Reply::decode(&frame(text)[4..]), (ENVELOPE, Ok(reply)));
    }
}

#[test]
fn no_length_is_trusted() {
    for (_, text) in requests() {
        let whole = &frame(text)[4..];
        assert!((0..whole.len()).all(|length| Request::decode(&whole[..length]).1.is_err()), "{text}");
    }
    for (text, error) in [
        ("00000003|00000001 00000001 00000001 ffffffff", FrameError::Truncated("memory blob")),
        ("00000001|00", FrameError::Trailing(1)),
        ("00000002|", FrameError::Kind(2)),
        ("00000005|00000000 00000002 00000000", FrameError::Role(2)),
        ("00000101|00000002", FrameError::Version(2)),
        ("00000101|00000001 00000000 00000000 00000001 ff", FrameError::Text("export")),
    ] {
        assert_eq!(Request::decode(&frame(text)[4..]), (ENVELOPE, Err(error)));
    }
    assert_eq!(frame_length([0, 0, 0x10, 1]), Err(FrameError::Oversized(4097)));
    assert_eq!(frame_length([0, 0, 0, 11]), Err(FrameError::Undersized(11)));
    let long = Reply::Error { code: Code::FULL, text: "é".repeat(FRAME_MAX) }.encode(ENVELOPE);
    assert_eq!(frame_length(long[..4].try_into().unwrap()), Ok(long.len() - 4));
}

#[test]
fn a_reply_is_its_request_with_the_outcome() {
    let fields = "00000009 0102030405060708 CODE 00001000 0000000000002000 0000000000003000 CAUSE";
    let message = |kind: &str, code, cause| {
        [hex(&format!("{kind} {}", fields.replace("CODE", code).replace("CAUSE", cause))), vec![0; 20]]
            .concat()
    };
    let request = Message::read_from_bytes(&message("00000002", "ffffffff", "ffffffff")).unwrap();
    assert_eq!((request.buffer_offset.get(), request.storage_offset.get()), (0x2000, 0x3000));
    assert_eq!(request.answered(None).as_bytes(), message("00000000", "00000000", "00000000"));
    assert_eq!(
        request.answered(Some(Cause::Backend)).as_bytes(),
        message("00000000", "00000011", "0000000a")
    );
}
