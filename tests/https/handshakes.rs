//! Handshakes that fail, or never end.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::*;

/// The header of a handshake's record of 512 bytes.
const BEGINNING: &[u8] = &[22, 3, 1, 2, 0];
const SLOW: usize = 256;

fn dial(site: &Site, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(site.address(S3_PORT)).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

fn last_words(mut stream: TcpStream) -> Vec<u8> {
    let mut said = Vec::new();
    stream.read_to_end(&mut said).unwrap();
    said
}

#[test]
fn slow_handshakes_are_bounded_in_time_and_hold_up_no_connection() {
    let site = https_site();
    let _appliance = serve(&site);
    let bucket = open(&site, "ca.pem").unwrap();
    let slow = Vec::from_iter((0..SLOW).map(|index| dial(&site, &BEGINNING[..index % 6])));
    let late = dial(&site, b"GET / HTTP/1.1\r\n\r\n");
    bucket.delete("key").unwrap();
    assert!(last_words(late).starts_with(b"HTTP/1.1 400 HTTPS Required"));
    expect_logged(&site, "a TLS handshake failed: it took over 10 s");
    slow.into_iter().for_each(|stream| assert_eq!(last_words(stream), b""));
    open(&site, "ca.pem").unwrap();
    let lines = site.log().matches("a TLS handshake failed").count();
    assert!(lines < SLOW / 2, "{lines} lines are beyond the log's rate limit");
}

#[test]
fn what_is_not_tls_gets_an_alert_and_a_probe_is_not_logged() {
    let site = https_site();
    let _appliance = serve(&site);
    drop(dial(&site, b""));
    assert_eq!(last_words(dial(&site, &[0; 8]))[0], 21, "an alert's record");
    expect_logged(&site, "client refused: a TLS handshake failed: received corrupt message");
    let log = site.log();
    let lines = Vec::from_iter(log.lines().filter(|line| line.contains("TLS")));
    assert!(lines.len() == 1 && lines[0].contains("peer=127."), "{log}");
}
