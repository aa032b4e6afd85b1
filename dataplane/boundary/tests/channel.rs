use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rocewell_boundary::{Channel, ChannelError, DESCRIPTORS_MAX};

type Text = Channel<String, String>;

fn pair() -> (Text, Text) {
    let (left, right) = UnixStream::pair().unwrap();
    (Channel::new(left), Channel::new(right))
}

fn descriptor_holding(text: &str) -> OwnedFd {
    let (mut writer, reader) = UnixStream::pair().unwrap();
    writer.write_all(text.as_bytes()).unwrap();
    reader.into()
}

fn content(descriptor: OwnedFd) -> String {
    let mut text = String::new();
    UnixStream::from(descriptor).read_to_string(&mut text).unwrap();
    text
}

#[test]
fn descriptors_stay_with_their_message_through_a_backlog() {
    let (mut sender, mut receiver) = pair();
    let text = |index: usize| format!("{index}{}", "x".repeat(index % 4 * 200_000));
    let labels = |index: usize| (0..index % 3).map(move |place| format!("{index}.{place}"));
    for index in 0..24 {
        sender.send(&text(index), labels(index).map(|label| descriptor_holding(&label)).collect()).unwrap();
    }
    assert!(sender.wants_write());
    let mut index = 0;
    while index < 24 {
        sender.flush().unwrap();
        while let Some((message, descriptors)) = receiver.receive().unwrap() {
            assert_eq!(message, text(index));
            assert!(descriptors.into_iter().map(content).eq(labels(index)));
            index += 1;
        }
    }
    assert!(!sender.wants_write());
}

#[test]
fn a_message_may_arrive_a_byte_at_a_time() {
    let (mut raw, socket) = UnixStream::pair().unwrap();
    let mut receiver = Text::new(socket);
    for byte in b"\x04\0\0\0\"hi\"" {
        assert!(receiver.receive().unwrap().is_none());
        raw.write_all(&[*byte]).unwrap();
    }
    assert_eq!(receiver.receive().unwrap().unwrap().0, "hi");
}

#[test]
fn what_was_sent_before_a_close_still_arrives() {
    let (mut sender, mut receiver) = pair();
    assert!(matches!(receiver.receive_within(Duration::from_millis(1)), Err(ChannelError::TimedOut)));
    receiver.send(&"never read".into(), vec![]).unwrap();
    sender.send(&"last".into(), vec![]).unwrap();
    drop(sender);
    assert_eq!(receiver.receive_within(Duration::from_secs(60)).unwrap().0, "last");
    assert!(matches!(receiver.receive(), Err(ChannelError::Closed)));
    assert!(matches!(receiver.send(&"late".into(), vec![]), Err(ChannelError::Closed)));
}

#[test]
fn sending_is_bounded() {
    let (mut sender, _receiver) = pair();
    assert!(matches!(sender.send(&"x".repeat(48 << 20), vec![]), Err(ChannelError::TooLarge(_))));
    let many = (0..=DESCRIPTORS_MAX).map(|_| descriptor_holding("")).collect();
    assert!(matches!(sender.send(&String::new(), many), Err(ChannelError::TooManyDescriptors(_))));
    let refusal = (0..100_000).find_map(|_| sender.send(&String::new(), vec![]).err());
    assert!(matches!(refusal, Some(ChannelError::Backlog)));
}

#[test]
fn bad_frames_are_errors() {
    let error_from = |bytes: &[u8]| {
        let (mut raw, socket) = UnixStream::pair().unwrap();
        raw.write_all(bytes).unwrap();
        Text::new(socket).receive().unwrap_err()
    };
    assert!(matches!(error_from(b"\xff\xff\xff\xff"), ChannelError::TooLarge(_)));
    assert!(matches!(error_from(b"\0\0\0\0"), ChannelError::Malformed(_)));
    assert!(matches!(error_from(b"\x01\0\0\0{"), ChannelError::Malformed(_)));
}
