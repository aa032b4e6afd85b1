use super::Derivation::{Compat, Standard};
use super::*;
use crate::Names;

/// The example in the NVMe over TCP specification.
const SHA256: &str = "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:";
const RETAINED: &str = "NVMeTLSkey-1:00:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:";
const SHA384: &str =
    "NVMeTLSkey-1:02:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwP/w0S89ELi3W2LxIcLXVsDn8kXZQ==:";
const NAMES: Names<'static> = Names { host: "nqn.psk-test-host", subsystem: "nqn.psk-test-subsys" };

fn key(text: &str) -> TlsKey {
    text.parse().unwrap()
}

fn resolve(text: &str, derivation: Derivation, identity: &str) -> Result<Vec<u8>, IdentityError> {
    let offered = PskIdentity::parse(identity.as_bytes())?;
    HostTlsKey { key: key(text), derivation }.psk_for(&offered).map(|psk| psk.secret)
}

#[test]
fn a_key_reads_as_users_save_it_and_is_never_shown() {
    for text in [SHA256, RETAINED, SHA384] {
        assert_eq!(key(&format!("\u{feff} {text} \r\n")).0.to_text("NVMeTLSkey-1:"), text);
        assert_eq!(format!("{:?}", key(text)), "TlsKey");
    }
    for (text, error) in [
        (SHA256.replace("NVMeTLSkey", "DHHC"), TlsKeyError::Form),
        (SHA256.trim_end_matches(':').to_owned(), TlsKeyError::Form),
        (SHA256.replace(":01:", ":02:"), TlsKeyError::Length(32)),
        (SHA384.replace(":02:", ":03:"), TlsKeyError::Length(48)),
        (SHA256.replace("VRL", "VRM"), TlsKeyError::Checksum),
    ] {
        assert_eq!(text.parse::<TlsKey>(), Err(error), "{text}");
    }
}

/// The digests are those that libnvme publishes with its tests.
#[test]
fn a_version_1_identity_tells_the_derivation() {
    for (text, derivation, digest) in [
        (SHA256, Standard, "iSbjiStwJ/1TrTvDlt2fjFmzvsytOJelidNnA+X5lEU="),
        (SHA256, Compat, "66GuqV08TsAGII39teWUfwQwizjv06Jy8jOcX3NAAzM="),
        (SHA384, Standard, "QhW2+Rp6RzHlNtCslyRxMnwJ11tKKhz8JCAQpQ+XUD8f9td1VeH5h53yz2wKJG1a"),
        (SHA384, Compat, "RsKmYJ3nAn1ApjjMloJFbAkLPivONDAX/xW327YBUsn2eGShXSjCZvBaOxscLqmz"),
    ] {
        let Psk { identity, secret } = key(text).psk_of_version_1(NAMES, derivation).unwrap();
        assert_eq!(identity, format!("NVMe1R{} {} {} {digest}", &text[13..15], NAMES.host, NAMES.subsystem));
        for setting in [Standard, Compat] {
            assert_eq!(resolve(text, setting, &identity).unwrap(), secret);
        }
        assert_eq!(
            resolve(text, Standard, &identity.replace("-host", "-other")),
            Err(IdentityError::OtherKey)
        );
    }
}

/// What nvme-cli 2.16 and 2.13 put in the kernel's keyring: the start of each key.
#[test]
fn the_keys_are_those_that_nvme_cli_derives() {
    let names = Names { host: "nqn.2026-12.com.example:guest", subsystem: "nqn.2026-12.io.rocewell:db" };
    let sha256 = key("NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:");
    let sha384 =
        key("NVMeTLSkey-1:02:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBz4YagQ==:");
    for (key, derivation, starts) in [
        (&sha256, Standard, [0xe851c3516dd7c4c4, 0xba9373d0d68119af]),
        (&sha256, Compat, [0xa7a1ec3d7b069122, 0x029b2e30e232cf55]),
        (&sha384, Standard, [0xfd5326260c8fd2bc, 0xbe6dde30834d8d4b]),
        (&sha384, Compat, [0xa312409b51eb707e, 0x8c33ec0842419189]),
    ] {
        let psks = [key.psk_of_version_0(names, derivation), key.psk_of_version_1(names, derivation)];
        assert_eq!(psks.map(|psk| u64::from_be_bytes(*psk.unwrap().secret.first_chunk().unwrap())), starts);
    }
}

#[test]
fn the_setting_decides_where_the_identity_cannot() {
    for derivation in [Standard, Compat] {
        let offers = [
            (SHA256, key(SHA256).psk_of_version_0(NAMES, derivation)),
            (RETAINED, key(RETAINED).psk_of_version_1(NAMES, derivation)),
        ];
        for (text, offer) in offers {
            let Psk { identity, secret } = offer.unwrap();
            for setting in [Standard, Compat] {
                assert_eq!(resolve(text, setting, &identity).unwrap() == secret, setting == derivation);
            }
        }
    }
}

#[test]
fn a_bad_identity_is_refused_with_its_fault() {
    let long = "n".repeat(200);
    for (identity, error) in [
        ("", IdentityError::Form),
        ("Client_identity", IdentityError::Form),
        ("NVMe0R01 a", IdentityError::Form),
        ("NVMe0R01 a b c", IdentityError::Form),
        ("NVMe1R01 a b", IdentityError::Form),
        ("NVMe1R01 a b c d", IdentityError::Form),
        ("NVMe0R01  b", IdentityError::Form),
        ("NVMe0R01 a\n b", IdentityError::Form),
        ("NVMe0R03 a b", IdentityError::Form),
        ("NVMe2R01 a b", IdentityError::Form),
        (&format!("NVMe0R01 {long}{long} b"), IdentityError::Form),
        (&format!("NVMe0R01 {long} {long}"), IdentityError::TooLong),
        ("NVMe1G01 a b c", IdentityError::Generated),
        ("NVMe0R02 a b", IdentityError::OtherHash),
    ] {
        assert_eq!(resolve(SHA256, Standard, identity), Err(error), "{identity}");
    }
}

#[test]
fn a_host_uses_tls_exactly_if_it_has_a_key() {
    use TlsMode::{Off, Optional, Required};
    let allowed =
        |is_discovery| {
            let cases = [Off, Optional, Required].into_iter().flat_map(|mode| {
                [(mode, false, false), (mode, false, true), (mode, true, false), (mode, true, true)]
            });
            Vec::from_iter(cases.filter(|&(mode, has_key, uses_tls)| {
                check_tls(mode, has_key, uses_tls, is_discovery).is_ok()
            }))
        };
    let always =
        [(Off, false, false), (Optional, false, false), (Optional, true, true), (Required, true, true)];
    assert_eq!(allowed(false), always);
    let more = Vec::from_iter(allowed(true).into_iter().filter(|case| !always.contains(case)));
    assert_eq!(more, [(Off, true, false), (Optional, true, false)]);
}

#[test]
fn only_the_same_key_has_the_same_id() {
    for first in [SHA256, RETAINED, SHA384] {
        for second in [SHA256, RETAINED, SHA384] {
            assert_eq!(key(first).id() == key(second).id(), first == second);
        }
    }
}
