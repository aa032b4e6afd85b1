//! What `rocewell check` finds out about the machine. Its verbs side is in tests/guest/restart.test.

use std::net::{TcpListener, UdpSocket};

use support::{RDMA_LISTENER, SCRATCH, Site, TCP_LISTENER, refusal};

fn report(site: &Site) -> String {
    let output = site.command("check").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn it_reports_what_serve_then_gets_and_passes_while_that_runs() {
    let site = Site::new(&[RDMA_LISTENER, TCP_LISTENER, SCRATCH]);
    let said = report(&site);
    for fact in ["is on lo", "provider soft", "receive buffer", "NUMA", "hugepages auto", "memlock   0MiB"] {
        assert!(said.contains(fact), "{fact} in {said}");
    }
    let appliance = site.serve();
    let status = appliance.status();
    let mtu = said.lines().find_map(|line| line.trim().strip_prefix("RoCE MTU ")).unwrap();
    assert!(status["listeners"][0]["reason"].as_str().unwrap().contains(&format!("MTU {mtu},")));
    assert!(said.contains(&format!("cores     [{}] of", status["cores"][0]["cpu"])), "{said}");
    assert!(report(&site).contains("in use by a running appliance"));
}

#[test]
fn each_problem_with_a_listener_has_its_line_and_its_cure() {
    let site = Site::new(&[
        RDMA_LISTENER,
        TCP_LISTENER,
        "[[listener]]\nprotocol = 'nvme-tcp'\naddress = '192.0.2.77'\n",
        "[[listener]]\nprotocol = 'nvme-rdma'\naddress = '127.0.0.2'\nservice_level = 3\n",
        "[[listener]]\nprotocol = 'nvme-rdma'\naddress = '127.0.0.3'\nprovider = 'verbs'\n",
    ]);
    let _squatters = (
        UdpSocket::bind(site.address(4791)).unwrap(),
        [4420, 9420].map(|port| TcpListener::bind(site.address(port)).unwrap()),
    );
    let said = refusal(site.command("check").output().unwrap());
    let expected = [
        (3, "choose another port"),
        (7, "UDP port 4791"),
        (11, "choose another port"),
        (14, "bring its interface up"),
        (15, "remove it, and use dscp"),
        (22, "Debian: "),
    ];
    assert_eq!(said.lines().count(), expected.len(), "{said}");
    for (problem, (line, cure)) in said.lines().zip(expected) {
        assert!(problem.contains(&format!("toml:{line}: ")) && problem.contains(cure), "{said}");
    }
}

#[test]
fn the_budget_counts_each_ram_volume_and_huge_pages_that_are_lacking_are_named() {
    let budget = |parts: &[&str]| -> u64 {
        let said = report(&Site::new(parts));
        let line = said.lines().find_map(|line| line.strip_prefix("memory ")).unwrap();
        line.trim().split_once("MiB").unwrap().0.parse().unwrap()
    };
    assert_eq!(budget(&[SCRATCH]) - budget(&[]), 16 + 2);
    assert!(budget(&[RDMA_LISTENER]) > budget(&[]));

    let greedy =
        "[dataplane]\nhugepages = 'require'\n[[volume]]\nname = 'v'\nbackend = 'ram'\nsize = '1PiB'\n";
    assert!(
        refusal(Site::new(&[greedy]).command("check").output().unwrap()).contains("sysctl vm.nr_hugepages=")
    );
}

#[test]
fn a_pool_and_its_volumes_need_not_exist_yet_and_none_is_made() {
    for path in ["pool", "state/pool"] {
        let site = Site::new(&[
            &format!("[[pool]]\nname = 'p'\npath = '{path}'\n"),
            "[[volume]]\nname = 'a'\npool = 'p'\nsize = '1M'\n",
            "[[volume]]\nname = 'b'\npool = 'p'\nfrom_volume = 'a'\n",
        ]);
        let said = report(&site);
        for fact in ["pool      p: directory /", " take snapshots\n", "volume    a: pool p 1MiB,"] {
            assert!(said.contains(fact), "{fact} in {said}");
        }
        assert!(!site.path(path).exists() && !site.path("state").exists());
    }
}

#[test]
fn each_problem_with_a_pool_has_its_line_and_its_cure() {
    let site = Site::new(&[
        "[[pool]]\nname = 'q'\npath = 'absent/pool'\n",
        "[[pool]]\nname = 'p'\npath = 'pool'\n",
        "[[volume]]\nname = 'huge'\npool = 'p'\nsize = '1P'\n",
        "[[volume]]\nname = 'copy'\npool = 'p'\nfrom_volume = 'typo'\n",
        "[[volume]]\nname = 'sizeless'\npool = 'p'\n",
        "[[volume]]\nname = 'blameless'\npool = 'q'\n",
    ]);
    let said = refusal(site.command("check").output().unwrap());
    let expected =
        [(6, "make or mount it"), (13, "set overcommit"), (17, "no volume named"), (18, "give a size")];
    assert_eq!(said.lines().count(), expected.len(), "{said}");
    for (problem, (line, cure)) in said.lines().zip(expected) {
        assert!(problem.contains(&format!("toml:{line}: ")) && problem.contains(cure), "{said}");
    }
}

#[test]
fn a_pools_volume_that_has_gone_is_a_problem() {
    let site = Site::new(&[
        "[[pool]]\nname = 'p'\npath = 'pool'\n[[volume]]\nname = 'a'\npool = 'p'\nsize = '1M'\n",
    ]);
    let appliance = site.serve();
    appliance.status_when("the volume", |status| status["volumes"][0]["state"] == "online");
    assert!(report(&site).contains("in use by a running appliance"));
    appliance.stop();
    std::fs::remove_dir_all(site.path("pool/rocewell-pool/volumes/a")).unwrap();
    assert!(refusal(site.command("check").output().unwrap()).contains("never made afresh"));
}

#[test]
fn it_says_which_paths_are_in_the_clear_and_what_to_use_instead() {
    let listener = |name: &str, protocol: &str, port: u16, rest: &str| {
        format!("[[listener]]\nname = '{name}'\nprotocol = '{protocol}'\naddress = '{{ip}}:{port}'\n{rest}\n")
    };
    let files = "tls_cert_file = 'cert.pem'\ntls_key_file = 'key.pem'\n";
    let required = listener("required", "nvme-tcp", 4421, "tls = 'required'");
    let secure = listener("secure", "s3", 9443, &format!("{files}rdma = false"));
    let site = Site::new(&[files, &required, &secure]);
    let issued = rcgen::generate_simple_self_signed([site.ip.to_string()]).unwrap();
    std::fs::write(site.path("cert.pem"), issued.cert.pem()).unwrap();
    std::fs::write(site.path("key.pem"), issued.signing_key.serialize_pem()).unwrap();
    let lines = |verdict: &str| {
        Vec::from_iter(
            report(&site).lines().filter_map(|line| Some(line.strip_prefix(verdict)?.trim().to_owned())),
        )
    };
    assert_eq!((lines("encrypted").len(), lines("clear")), (3, Vec::new()));

    let optional = listener("optional", "nvme-tcp", 4421, "tls = 'optional'");
    let (plain, secure) =
        (listener("plain", "s3", 9000, "rdma = false"), listener("secure", "s3", 9443, files));
    site.configure(&[RDMA_LISTENER, TCP_LISTENER, &optional, &plain, &secure, support::DIRECT_LISTENER]);
    let expected = [
        ("admin", "loopback"),
        ("listener rdma", "use nvme-tcp with TLS"),
        ("listener tcp", "set tls = \"required\""),
        ("listener optional", "the other hosts"),
        ("listener plain", "set tls_cert_file"),
        ("listener secure", "rdma = false"),
        ("listener direct", "Arrow"),
        ("RoCE", "IPsec or MACsec"),
    ];
    let clear = lines("clear");
    assert_eq!(clear.len(), expected.len(), "{clear:?}");
    for (line, (subject, words)) in clear.iter().zip(expected) {
        assert!(line.starts_with(subject) && line.contains(words), "{line}");
    }
}

#[test]
fn a_name_that_is_not_an_nqn_gets_advice_once() {
    let said = report(&Site::new(&[
        "[[host]]\nnqn = 'client1'\n",
        "[[export]]\nname = 'old'\nnqn = 'testnqn'\nhosts = ['client1', 'client2']\n",
        "[[export]]\nname = 'new'\nhosts = ['nqn.2026-12.com.example:app']\n",
    ]));
    let advised = said.lines().filter(|line| line.starts_with("advice") && line.contains("is not an NQN"));
    let names = Vec::from_iter(advised.map(|line| line.split('"').nth(1).unwrap()));
    assert_eq!(names, ["testnqn", "client1", "client2"], "{said}");
}

#[test]
fn what_would_keep_a_host_from_its_disks_gets_advice() {
    let export = |name: &str, hosts: &str| {
        format!("[[export]]\nname = '{name}'\nvolumes = ['v']\nhosts = [{hosts}]\n")
    };
    let site = Site::new(&[
        "[[listener]]\nprotocol = 'nvme-tcp'\naddress = '{ip}:8009'\ndiscovery_only = true\n",
        "[[volume]]\nname = 'v'\nbackend = 'ram'\nsize = '1MiB'\n",
        "[[host]]\nnqn = 'a'\ntls_key_file = 'a.psk'\n",
        &export("first", "'a'"),
        &export("second", "'b'"),
        &export("third", "'b', 'c'"),
    ]);
    std::fs::write(site.path("a.psk"), "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:")
        .unwrap();
    let _squatter = TcpListener::bind(site.address(8009)).unwrap();
    let said = report(&site);
    for advice in
        ["by the exports second and third", "host a has a TLS key, and so cannot", "no discovery on its own"]
    {
        assert!(said.contains(advice), "{advice} in {said}");
    }
    assert!(!said.contains("by the exports first"), "{said}");
}

#[test]
fn a_host_that_the_tls_rules_leave_no_way_in_gets_advice() {
    let mut config = "[[host]]\nnqn = 'keyed'\ntls_key_file = 'a.psk'\n".to_owned();
    for (tls, port) in [("off", 4420), ("optional", 4421), ("required", 4422)] {
        config += &format!("[[listener]]\nname = '{tls}'\nprotocol = 'nvme-tcp'\n");
        config += &format!("address = '{{ip}}:{port}'\ntls = '{tls}'\n");
    }
    for (name, listeners) in
        [("a", "'off'"), ("b", "'optional'"), ("c", "'required'"), ("d", "'off', 'required'")]
    {
        config += &format!("[[volume]]\nname = '{name}'\nbackend = 'ram'\nsize = '1MiB'\n");
        config += &format!("[[export]]\nname = '{name}'\nvolumes = ['{name}']\nlisteners = [{listeners}]\n");
        config += "hosts = ['keyed', 'plain']\n";
    }
    let site = Site::new(&[&config]);
    std::fs::write(site.path("a.psk"), "NVMeTLSkey-1:01:VRLbtnN9AQb2WXW3c9+wEf/DRLz0QuLdbYvEhwtdWwNf9LrZ:")
        .unwrap();
    let said = report(&site);
    assert!(said.contains("host keyed cannot reach export a: it has a TLS key"), "{said}");
    assert!(said.contains("host plain cannot reach export c: it has no TLS key"), "{said}");
    assert_eq!(said.matches("cannot reach export").count(), 2, "{said}");
}
