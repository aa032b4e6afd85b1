//! HTTPS from the built binary: our own clients, and a certificate's life. Stock clients, captures and damaged
//! connections are in `tests/clients/s3`.

mod certificates;
mod clients;
mod crowds;
mod handshakes;

use std::fs;
use std::time::{Duration, SystemTime};

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rocewell::object::{Bucket, Options};
use rocewell::{Error, Memory};
use support::s3::*;

const FILES: &str = "tls_cert_file = 'cert.pem'\ntls_key_file = 'key.pem'\n";
const DAY: i64 = 24 * 3600;

/// For the site's address, and valid between these days from now.
fn parameters(site: &Site, (from, until): (i64, i64)) -> CertificateParams {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let day = |days: i64| {
        rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(now.saturating_add_signed(days * DAY))
    };
    let mut parameters = CertificateParams::new([site.ip.to_string()]).unwrap();
    (parameters.not_before, parameters.not_after) = (day(from), day(until));
    parameters
}

/// Writes `cert.pem` and `key.pem`, and the certificate of the new CA that signed them as `ca`.
fn issue(site: &Site, ca: &str, days: (i64, i64)) {
    let (ca_key, key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, ca);
    fs::write(site.path(ca), authority.self_signed(&ca_key).unwrap().pem()).unwrap();
    let certificate = parameters(site, days).signed_by(&key, &Issuer::new(authority, ca_key)).unwrap();
    fs::write(site.path("cert.pem"), certificate.pem()).unwrap();
    fs::write(site.path("key.pem"), key.serialize_pem()).unwrap();
}

/// Its listener has a certificate from `ca.pem`.
fn https_site() -> Site {
    let site = s3_site(&[FILES]);
    issue(&site, "ca.pem", (-1, 90));
    site
}

fn options(site: &Site, ca: &str) -> Options {
    Options::new("writer", SECRET).ca_bundle(site.path(ca))
}

/// A new connection, which trusts only `ca`.
fn open(site: &Site, ca: &str) -> Result<Bucket, Error> {
    Bucket::open(&bucket_url(site, "https"), &Memory::new(4096).unwrap(), &options(site, ca))
}

#[track_caller]
fn expect_in(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "{wanted:?} is not in {text}");
}

#[track_caller]
fn expect_logged(site: &Site, wanted: &str) {
    wait_for(&format!("{wanted:?} in the log"), || site.log().contains(wanted).then_some(()));
}
