//! The read-only token.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use support::operator::*;

use crate::kinds::*;

pub fn monitor_token(site: &Site) -> String {
    fs::read_to_string(site.path("state/monitor.token")).unwrap()
}

#[test]
fn it_reads_all_but_secrets_and_hosts_names_and_changes_nothing() {
    let site = site(&[]);
    let appliance = serve(&site);
    make_one_of_each(&site);
    let _controller = Host::new(&site, Transport::Tcp).connect("e");
    site.admin(&["export", "add-host", "e", &format!("{HOST_NQN}2")]);
    rewrite(&site, |text| text + "[[host]]\nnqn = 'nq.2026-12.com.example: scripted'\n");
    refused(&site, "POST reload", NONE, (400, "", "scripted"));
    let (document, before, monitor) =
        (appliance.get("/openapi.json"), everything(&site), monitor_token(&site));
    let secrets =
        [token(&site), monitor.clone(), fs::read_to_string(site.path("state/keys/k.secret")).unwrap()];
    for (path, operations) in document["paths"].as_object().unwrap() {
        let names = [
            ("exports/{name}", "exports/e"),
            ("keys/{id}", "keys/k"),
            ("{nqn}", HOST_NQN),
            ("{id}", "1"),
            ("{", ""),
            ("}", ""),
        ];
        let path = names.iter().fold(path.clone(), |path, (from, to)| path.replace(from, to));
        for method in operations.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let (status, answer) = site.request(&method, &path, Some(&monitor)).unwrap();
            match (method.as_str(), path.ends_with("/config") || path.contains(HOST_NQN)) {
                ("GET", false) => assert!(status == 200 || answer["code"] == "not_found", "{path}: {answer}"),
                ("GET", true) => assert_eq!((status, &answer["code"]), (403, &json!("forbidden")), "{path}"),
                _ => assert_eq!((status, &answer["code"]), (403, &json!("read_only")), "{method} {path}"),
            }
            let text = answer.to_string();
            assert!(
                !text.contains("scripted") && !secrets.iter().any(|it| text.contains(it)),
                "{path}: {text}"
            );
        }
    }
    assert_eq!(everything(&site), before);
    assert_eq!(site.request("GET", "/api/v1/access-keys", Some(&monitor)).unwrap().1[0]["id"], "k");
}

#[test]
fn it_is_enough_off_loopback_and_for_the_commands() {
    // Any address but loopback needs a token for reads. All requests still go to the site's own.
    let port = TcpListener::bind("0.0.0.0:0").unwrap().local_addr().unwrap().port();
    let site = site(&[]);
    rewrite(&site, |text| text.replace(&site.address(9420).to_string(), &format!("0.0.0.0:{port}")));
    let _appliance = site.spawn();
    let command = |line: &str| {
        let mut command = rocewell();
        command.args(line.split(' ')).args(["--admin", &site.address(port).to_string(), "--token-file"]);
        command.arg(site.path("state/monitor.token")).output().unwrap()
    };
    wait_for("the API", || command("status").status.success().then_some(()));
    let ask = |request, token| exchange_at(site.address(port), &http_request(request, token, &[], ""));
    let monitor = monitor_token(&site);
    assert_eq!(ask("GET audit", Some(&monitor)).body, json!([]), "the command's greeting is no refusal");
    assert_eq!([ask("GET volumes", None).status, ask("GET volumes", Some(&monitor)).status], [401, 200]);
    assert!(refusal(command("reload")).contains("read-only"));
}

#[test]
fn it_is_private_and_a_reload_replaces_it_but_never_with_the_admin_token() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let (path, old) = (site.path("state/monitor.token"), monitor_token(&site));
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    fs::remove_file(&path).unwrap();
    done(&site, "POST reload", NONE);
    let read = |token: &str| site.request("GET", "/api/v1/audit", Some(token)).unwrap().0;
    assert_eq!([read(&old), read(&monitor_token(&site))], [401, 200]);

    fs::write(&path, token(&site)).unwrap();
    refused(&site, "POST reload", NONE, (400, "", "the same as admin.token"));
    assert!(refusal(site.command("check").output().unwrap()).contains("the same as admin.token"));
}

#[test]
fn a_hosts_name_is_withheld_even_if_it_is_no_nqn() {
    let site = site(&[]);
    let appliance = serve(&site);
    create_volume(&site, "v", "ram");
    done(&site, "POST hosts", json!({ "nqn": "hidden1", "labels": { "host": "shown" } }));
    done(
        &site,
        "POST exports",
        json!({ "name": "e", "nqn": "disks", "volumes": ["v"], "hosts": ["hidden1"] }),
    );
    done(&site, "PUT exports/e/hosts/hidden2", NONE);
    assert_eq!(send(&site, "DELETE hosts/hidden3", NONE).0, 404);
    let host = |name: &str| Host { nqn: name.into(), ..Host::new(&site, Transport::Tcp) };
    let mut controller = host("hidden1").try_connect("disks").unwrap().enabled();
    controller.io_queue().write(1, 0, &pattern(1, BLOCK)).ok();
    assert!(host("hidden4").try_connect("disks").is_err());
    appliance.status_when("two disconnects", |status| length(&status["recent_disconnects"]) == 2);

    let monitor = monitor_token(&site);
    let read = |route: &str| site.request("GET", route, Some(&monitor)).unwrap();
    for route in ["status", "hosts", "exports", "connections", "disconnects", "stats", "audit"] {
        assert!(get(&site, route).to_string().contains("hidden"), "{route}");
        let (status, answer) = read(&format!("/api/v1/{route}"));
        assert!(status == 200 && !answer.to_string().contains("hidden"), "{route}: {answer}");
    }
    assert!(!read("/metrics").1.to_string().contains("hidden"));
    assert_eq!(read("/api/v1/hosts/hidden1").0, 403);
    assert_eq!(read("/api/v1/audit").1[2]["body"]["labels"]["host"], "shown");
}
