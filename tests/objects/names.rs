//! Who is told the names of hosts and access keys.

use support::s3::*;

const LISTED: &str = "[[volume]]\nname = 'v'\nbackend = 'ram'\nsize = '1MiB'\n\
    [[export]]\nname = 'e'\nvolumes = ['v']\nhosts = ['nqn.2026-12.com.example:scripted']\n";
const NAMES: [&str; 5] = ["com.example", "writer", "reader", "lost-its-file", "not-yet"];

#[test]
fn without_the_token_no_route_names_a_host_or_a_key() {
    let site = s3_site(&[DIRECT_LISTENER, LISTED]);
    let appliance = serve(&site);
    done(&site, "POST access-keys", json!({ "id": "lost-its-file", "buckets": {} }));
    std::fs::remove_file(site.path("state/keys/lost-its-file.secret")).unwrap();
    done(&site, "POST reload", NONE);
    rewrite(&site, |text| text.replace("'reader'", "'not-yet'").replace("'writer'", "'not-yet'"));
    assert_eq!(send(&site, "POST reload", NONE).0, 400);

    let host = Host::new(&site, Transport::Tcp);
    let mut controller = host.connect("e");
    let mut queue = controller.io_queue();
    queue.write(1, 0, &pattern(1, BLOCK)).ok();
    drop(host.connect("e"));
    let unlisted = rocewell::block::Options::new().host("nqn.2026-12.com.example:stranger");
    assert!(
        rocewell::block::Disk::open_with(&format!("direct://{}/e", site.address(4430)), &unlisted).is_err()
    );
    let mut peer = soft_peer(1);
    let _channel = peer.connect(&api(&site, "writer"));
    appliance.status_when("both disconnects", |status| {
        ["scripted", "stranger"].iter().all(|name| status["recent_disconnects"].to_string().contains(name))
    });

    let (document, mut told) = (appliance.get("/openapi.json"), String::new());
    let paths = document["paths"].as_object().unwrap().iter().filter(|(_, path)| path.get("get").is_some());
    for (path, _) in paths.filter(|(path, _)| !path.contains("hosts/") && !path.contains("keys/")) {
        let name = if path.contains("buckets") { "models" } else { "e" };
        let route = path.replace("{name}", name).replace("{id}", "1");
        let (code, answer) = site.request("GET", &route, None).unwrap();
        let (full_code, full_answer) = site.request("GET", &route, Some(&token(&site))).unwrap();
        let wanted = if route.ends_with("/audit") || route.ends_with("/config") { 401 } else { full_code };
        assert!(
            code == wanted && !NAMES.iter().any(|name| answer.to_string().contains(name)),
            "{route}: {answer}"
        );
        told += &full_answer.to_string();
    }
    assert!(NAMES.iter().all(|name| told.contains(name)));
    for (list, known) in [("hosts", HOST_NQN), ("access-keys", "writer")] {
        let ask = |name: &str| site.request("GET", &format!("/api/v1/{list}/{name}"), None).unwrap();
        assert_eq!((ask(known).0, ask(known)), (403, ask("nqn.2026-12.com.example:guess")));
    }

    let status = site.request("GET", "/api/v1/status", None).unwrap().1;
    assert_eq!(status["exports"][0]["hosts"], json!(["(withheld)"]));
    assert!(status["reload_error"].to_string().contains(": the id (withheld) is used twice"), "{status}");
    assert!(String::from_utf8(site.admin(&["export", "list"]).stdout).unwrap().contains(HOST_NQN));
}
