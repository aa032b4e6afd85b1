//! What to do about each kind of refusal. No cure holds a name, so anybody may read it.

use rocewell_boundary::RefusalCode;

pub fn cure(code: RefusalCode) -> &'static str {
    use RefusalCode::*;
    match code {
        NoSuchExport => "give the host an NQN that `rocewell export list` shows, or create the export",
        OtherListener => {
            "connect as `rocewell export show EXPORT` says, or add this listener to the export's `listeners`"
        }
        HostNotListed => "correct the host's NQN, or admit it with `rocewell export add-host EXPORT HOST`",
        NoSuchVolume => {
            "ask for an NSID that `rocewell export show EXPORT` lists, or add a volume to the export"
        }
        NoKey => "give the host its key, as with `nvme connect --dhchap-secret`",
        WrongKey => "give the host and the appliance the same key, and connect again",
        NoControllerKey => {
            "give the host's entry here its controller key, or connect without `--dhchap-ctrl-secret`"
        }
        WrongControllerKey => "give the host and the appliance the same controller key, and connect again",
        AuthenticationFailed => {
            "see the host's log, and the hashes and groups that it offers for DH-HMAC-CHAP"
        }
        TlsRequired => "connect to an nvme-tcp listener that has TLS on, with `nvme connect --tls`",
        TlsOff => "set the listener's `tls` to `optional` or `required`, or connect without `--tls`",
        NoTlsKey => "correct the host's NQN, or give that host a TLS key here",
        WrongTlsKey => "give the host and the appliance the same TLS key, and connect again",
        TlsIdentity => {
            "insert the host's TLS key under the host NQN and the subsystem NQN that it connects with"
        }
        TlsFailed => {
            "see the client's log and its TLS settings; `rocewell status` shows any fault of a certificate"
        }
        WrongPort => "connect to the port of an nvme-rdma listener that `rocewell listener list` shows",
        WrongRoute => "have the host reach the listener's own address and interface, with no NAT between",
        MtuTooLarge => "raise the MTU of the appliance's interface, or lower the host's",
        RdmaFailed => "see that UDP port 4791 passes both ways, and that the MTU is the same along the path",
        StaleController => "let the host connect afresh, which Linux does by itself",
        NoSuchAccessKey => "give the client an id that `rocewell access-key list` shows, or create the key",
        WrongSecret => "give the client the access key's secret, and let no proxy change its requests",
        ClockSkew => "set the clocks of the client and the appliance",
        AccessDenied => {
            "correct what the cause names, or use a key that has the right; `rocewell access-key list` shows the rights"
        }
        NoSuchBucket => "use a name that `rocewell bucket list` shows, or create the bucket",
        NoSpace => "delete objects, or raise the bucket's quota or enlarge its disk",
        RdmaDeclined => "use plain HTTP, as most clients then do by themselves, or give the listener RDMA",
        PlainHttp => "give the client a URL that begins with https",
        HttpsOff => {
            "give the client a URL that begins with http, or set `tls_cert_file` and `tls_key_file` here"
        }
        CertificateRejected => {
            "have the client trust the certificate's CA, and use a name that the certificate has"
        }
        NoToken | WrongToken => "send the content of admin.token or monitor.token, from the state directory",
        ReadOnlyToken => "send the content of admin.token, from the state directory",
        ForeignOrigin => "open the API by its own address; on loopback, a proxy must send `Host: localhost`",
        WrongProtocol => {
            "give the client the port of a listener for its protocol, which `rocewell listener list` shows"
        }
        Malformed => "correct what the cause names, and see that the client uses this port's protocol",
        Unsupported => "turn that feature off in the client",
        TimedOut => "see the client's log, and the network between the two",
        NotReady => "try again; if that lasts, `rocewell status` has the cause",
        NoRoom => {
            "keep within the limit that the cause names, or try again later; `rocewell connections` lists what is open"
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_guide_has_every_code_with_its_cure() {
        let guide = include_str!("../../../../docs/guide/troubleshooting.md").to_lowercase();
        // Serde's complaint lists them all.
        let complaint = serde_json::from_str::<RefusalCode>("\"\"").unwrap_err().to_string();
        let names = Vec::from_iter(complaint.split('`').skip(3).step_by(2));
        assert!(names.contains(&"no-such-export") && names.contains(&"no-room"));
        for name in names {
            let end = format!("| {} |", cure(serde_json::from_value(name.into()).unwrap()).to_lowercase());
            assert!(
                guide.lines().any(|row| row.starts_with(&format!("| `{name}` |")) && row.ends_with(&end)),
                "{name}"
            );
        }
    }
}
