//! URLs, headers, keys and the config file. What parses prints as something that parses to the same.

use std::fmt::Display;
use std::str::FromStr;

use rocewell_config::Source;
use rocewell_wire::s3rdma::{Descriptor, Token};
use rocewell_wire::sigv4::Authorization;

fn prints_as_itself<T: Display>(text: &str, parse: impl Fn(&str) -> Option<T>) {
    if let Some(printed) = parse(text).map(|value| value.to_string()) {
        assert_eq!(parse(&printed).map(|value| value.to_string()).as_ref(), Some(&printed), "{text:?}");
    }
}

fn parsed<T: FromStr>(text: &str) -> Option<T> {
    text.parse().ok()
}

pub fn run(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    prints_as_itself(text, parsed::<rocewell::block::Url>);
    prints_as_itself(text, parsed::<rocewell::object::Url>);
    prints_as_itself(text, parsed::<rocewell::rpc::Url>);
    prints_as_itself(text, parsed::<rocewell_config::Size>);
    prints_as_itself(text, parsed::<rocewell_config::Address<4420>>);
    prints_as_itself(text, parsed::<rocewell_config::Nguid>);
    prints_as_itself(text, Token::parse);
    prints_as_itself(text, Descriptor::parse);
    _ = (
        Authorization::parse(text),
        parsed::<rocewell_config::Cores>(text),
        parsed::<rocewell_auth::Key>(text),
        parsed::<rocewell_auth::TlsKey>(text),
        rocewell_auth::PskIdentity::parse(input),
    );
}

pub fn seeds() -> Vec<Vec<u8>> {
    let seeds = [
        "nvme+rdma://[2001:db8::1]:4420/nqn.2026-12.io.rocewell:db",
        "direct://192.0.2.1:4430/db",
        "s3+rdma://storage.example:9000/bucket",
        "rpc://192.0.2.1:4430",
        "1 GiB",
        "2-3,8",
        "AWS4-HMAC-SHA256 Credential=a/20261226/r/s3/aws4_request, SignedHeaders=host, Signature=00",
        crate::keys::HOST_KEY,
        "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:",
        "NVMe1R01 nqn.host nqn.subsystem iSbjiStwJ/1TrTvDlt2fjFmzvsytOJelidNnA+X5lEU=",
    ];
    seeds.map(Vec::from).into_iter().chain([b"rc:1:2:3:4".to_vec(), vec![b'0'; 88]]).collect()
}

/// Every refusal says where, and on lines that a terminal can show.
pub fn run_config(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    if let Err(error) = Source::new("/r.toml", text).parse() {
        let is_plain = |line: &str| line.starts_with("/r.toml:") && !line.contains(char::is_control);
        assert!(error.to_string().split('\n').all(is_plain), "{error}");
    }
}

pub fn config_seeds() -> Vec<Vec<u8>> {
    let gateway = "gateway = { id = 1, referrals = [{ protocol = 'nvme-tcp', address = '192.0.2.1' }] }\n\
                   volume = [{ name = 'a', backend = 'rbd', pool = 'p', image = 'i' }]\n\
                   export = [{ name = 'e', hosts = 'any', volumes = [{ name = 'a', nsid = 1 }] }]\n\
                   host = [{ nqn = 'nqn.2026-12.a:b', secret_file = 'k' }]";
    [include_str!("../../../config/example.toml"), include_str!("../../../config/default.toml"), gateway]
        .map(Vec::from)
        .into()
}
