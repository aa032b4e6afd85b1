//! The commands that drive the API.

use support::commands::{run, shows};
use support::operator::*;

#[test]
fn an_operator_builds_inspects_and_takes_down_an_export() {
    let (site, odd) = (site(&[]), "nqn.2026-12.com.example:a/b?c#%d");
    let _appliance = serve(&site);
    shows(&site, "volume create a --backend ram --size 1M --block-size 512", "a api ram 1MiB 512B online");
    shows(&site, "volume create b --backend file --path b.img --size 1M", "b api file 1MiB 4KiB online");
    shows(&site, "volume set b --size 2M", "b api file 2MiB");
    let address = site.address(4421);
    run(&site, &format!("listener create l --protocol nvme-tcp --address {address} --option dscp=26"));
    assert_eq!(done(&site, "GET listeners/l", NONE)["dscp"], 26);
    run(&site, &format!("export create e --volumes a=7 --hosts {HOST_NQN} --listeners tcp"));
    shows(&site, "export add-volume e b --nsid 3", &format!("e api {} a=7,b=3 tcp {HOST_NQN}", nqn("e")));
    run(&site, &format!("export add-host e {odd}"));
    shows(&site, "host list", &format!("{odd} api none 0 e"));
    run(&site, &format!("host delete {odd}"));
    assert_eq!(
        serde_json::from_str::<Value>(&run(&site, "export list --json")).unwrap(),
        done(&site, "GET exports", NONE)
    );

    let mut controller = Host::new(&site, Transport::Tcp).connect("e");
    shows(&site, "connections", "1 tcp");
    shows(&site, "status", "b api file 2MiB");
    shows(&site, "status", concat!("rocewell ", env!("CARGO_PKG_VERSION"), ": ok"));
    run(&site, "connections drop 1");
    controller.admin.ended();
    assert!(run(&site, "connections recent").contains("an operator dropped it"));

    assert!(
        refusal(site.admin(&["volume", "set", "b", "--size", "1M"])).contains("size: the volume has 2MiB")
    );
    for line in
        ["export remove-volume e b", "volume delete b --delete-file", "export delete e", "listener delete l"]
    {
        run(&site, line);
    }
    assert!(!site.path("data/b.img").exists());
    assert_eq!(run(&site, "export list").lines().count(), 1);
}

#[test]
fn an_appliance_that_is_not_there_is_named() {
    let site = site(&[]);
    assert!(refusal(site.admin(&["status"])).contains("see --token-file"));
    serve(&site).stop();
    assert!(
        refusal(site.admin(&["status"])).contains(&format!("cannot reach http://{}", site.address(9420)))
    );
}

#[test]
fn the_completions_and_the_man_page_cover_nested_commands() {
    for line in ["completions bash", "completions zsh", "completions fish", "man"] {
        let output = rocewell().args(line.split(' ')).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap().replace("\\-", "-");
        assert!(
            output.status.success() && text.contains("add-volume") && text.contains("delete-file"),
            "{line}"
        );
    }
}
