//! Discovery controllers.

use std::net::TcpListener;
use std::time::Duration;

use rocewell_wire::nvme::event::{AsyncEvent, ENABLE_DISCOVERY_CHANGED};
use rocewell_wire::nvme::identify::{self, cns};
use rocewell_wire::nvme::log::{DiscoveryEntry, page};
use rocewell_wire::nvme::{feature, text};

use support::nvme::*;

fn listed(discovery: &mut Controller) -> Vec<String> {
    let describe = |entry: &DiscoveryEntry| {
        let transport = match entry.trtype {
            DiscoveryEntry::TRTYPE_RDMA if entry.tsas == DiscoveryEntry::TSAS_ROCE_V2 => "rdma",
            DiscoveryEntry::TRTYPE_TCP => "tcp",
            other => panic!("transport {other}"),
        };
        assert_eq!(
            (entry.adrfam, entry.subtype, entry.cntlid.get()),
            (1, DiscoveryEntry::SUBTYPE_NVM, 0xffff)
        );
        let [address, port, nqn] =
            [&entry.traddr[..], &entry.trsvcid, &entry.subnqn].map(|it| text::unpadded(it).unwrap());
        format!("nvme+{transport}://{address}:{port}/{nqn}")
    };
    let mut urls: Vec<_> = discovery.discovery_log().1.iter().map(describe).collect();
    urls.sort();
    urls
}

#[test]
fn each_host_is_told_only_of_what_admits_it() {
    let export = |name: &str, rest: &str| format!("[[export]]\nname = '{name}'\n{rest}\n");
    let exports = [
        export("a", "hosts = ['nqn.2026-12.com.example:other']"),
        export("b", &format!("hosts = ['{HOST_NQN}']")),
        export("c", "hosts = ['nqn.2026-12.com.example:other']\nlisteners = ['tcp']"),
        export("d", "hosts = ['nqn.2026-12.com.example:third']"),
    ];
    on_both(&[&exports.concat()], |Appliance { site, .. }, host| {
        assert_eq!(listed(&mut host.discover()), [site.url("rdma", "b"), site.url("tcp", "b")]);
        let named = |name: &str| Host { nqn: format!("nqn.2026-12.com.example:{name}"), ..host.clone() };
        let expected = [site.url("rdma", "a"), site.url("tcp", "a"), site.url("tcp", "c")];
        assert_eq!(listed(&mut named("other").discover()), expected);
        assert!(listed(&mut named("stranger").discover()).is_empty());
    });
}

#[test]
fn the_log_reads_the_same_in_any_pieces_and_nothing_else_is_offered() {
    on_both(&[SCRATCH], |_, host| {
        let mut discovery = host.discover();
        let whole: [u8; 8192] = discovery.log(page::DISCOVERY, 0, 0);
        assert!(whole[8] == 2 && is_zero(&whole[3072..]));
        assert_eq!(discovery.log::<[u8; 300]>(page::DISCOVERY, 0, 1028), whole[1028..1328]);
        let identity: identify::Controller = discovery.identify(cns::CONTROLLER, 0);
        assert_eq!((identity.cntrltype, identity.nn.get()), (identify::Controller::TYPE_DISCOVERY, 0));
        for (command, length, status) in [
            (Command::get_log_page(page::DISCOVERY, 0, 2, 4), 4, Status::INVALID_FIELD),
            (Command::get_log_page(page::DISCOVERY, 0, 1 << 40, 4), 4, Status::INVALID_FIELD),
            (Command::get_log_page(page::SMART, 0, 0, 512), 512, Status::INVALID_LOG_PAGE),
            (Command::identify(cns::NAMESPACE, 1), 4096, Status::INVALID_FIELD),
        ] {
            assert_eq!(discovery.admin.run(command, Data::In(length)).status, status.do_not_retry());
        }
    });
}

#[test]
fn keep_alives_hold_a_discovery_controller_beyond_its_time_out() {
    let site = site(&[SCRATCH]);
    let appliance = serve(&site);
    let discover =
        |transport, keep_alive_ms| Host { keep_alive_ms, ..Host::new(&site, transport) }.discover();
    let mut kept = Transport::BOTH.map(|transport| discover(transport, 3000));
    // This one is the clock: it has twice the time-out, and sends nothing.
    let _silent = discover(Transport::Tcp, 6000);
    wait_for("the silent controller to expire", || {
        kept.iter_mut().for_each(Controller::keep_alive);
        std::thread::sleep(Duration::from_millis(100));
        (target_counter(&appliance, Transport::Tcp, "timeouts") > 0).then_some(())
    });
    kept.iter_mut().for_each(|discovery| assert_eq!(listed(discovery).len(), 2));
}

#[test]
fn a_persistent_controller_hears_when_a_pending_listener_comes_up() {
    let site = site(&[SCRATCH]);
    let occupant = std::net::UdpSocket::bind(site.address(4791)).unwrap();
    let _appliance = site.serve();
    let mut discovery = Host::new(&site, Transport::Tcp).discover();
    discovery.set_feature(feature::ASYNC_EVENT_CONFIGURATION, ENABLE_DISCOVERY_CHANGED).ok();
    let request = discovery.request_event();
    let (generation, _) = discovery.discovery_log();
    assert_eq!(listed(&mut discovery), [site.url("tcp", "scratch")]);

    drop(occupant);
    assert_eq!(AsyncEvent::parse(discovery.admin.wait(request).ok().result), AsyncEvent::DISCOVERY_CHANGED);
    assert!(discovery.discovery_log().0 > generation);
    assert_eq!(listed(&mut discovery), [site.url("rdma", "scratch"), site.url("tcp", "scratch")]);
}

#[test]
fn a_tcp_listener_is_listed_only_once_its_port_is_ours() {
    let site = site(&[SCRATCH]);
    let occupant = TcpListener::bind(site.address(4420)).unwrap();
    let _appliance = site.serve();
    let mut discovery = Host::new(&site, Transport::Rdma).discover();
    assert_eq!(listed(&mut discovery), [site.url("rdma", "scratch")]);
    drop(occupant);
    wait_for("the TCP listener", || (listed(&mut discovery).len() == 2).then_some(()));
}

#[test]
fn a_listener_for_discovery_lists_the_others_and_is_no_path_to_data() {
    let listener =
        "[[listener]]\nname = 'd'\nprotocol = 'nvme-tcp'\naddress = '{ip}:8009'\ndiscovery_only = true\n";
    let site = site(&[listener, SCRATCH]);
    let _appliance = serve(&site);
    let host = Host { address: site.address(8009), ..Host::new(&site, Transport::Tcp) };
    assert_eq!(listed(&mut host.discover()), [site.url("rdma", "scratch"), site.url("tcp", "scratch")]);
    assert_eq!(host.try_connect(&nqn("scratch")).err().unwrap().status, Status::CONNECT_INVALID_PARAMETERS);
}

#[test]
fn hosts_and_exports_need_not_have_names_that_are_nqns() {
    on_both(
        &[SCRATCH, "[[export]]\nname = 'e'\nnqn = 'disk1'\nvolumes = ['scratch']\nhosts = ['web1']\n"],
        |_, host| {
            assert_eq!(host.try_connect("disk1").err().unwrap().status, Status::CONNECT_INVALID_HOST);
            let host = Host { nqn: "web1".into(), ..host };
            assert_eq!(listed(&mut host.discover()).iter().filter(|url| url.ends_with("/disk1")).count(), 2);
            prove_alive(&mut host.try_connect("disk1").ok().unwrap().enabled().io_queue(), 1);
        },
    );
}
