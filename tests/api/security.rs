//! The token, the Host check, TLS and `data_dirs`.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Output};
use std::thread;

use support::operator::*;

#[test]
fn every_change_in_the_openapi_document_needs_the_token_and_no_reply_or_log_has_it() {
    let site = site(&[SCRATCH]);
    let appliance = serve(&site);
    let (document, mut changes, token) = (appliance.get("/openapi.json"), 0, token(&site));
    for (path, operations) in document["paths"].as_object().unwrap() {
        let path = path.replace(['{', '}'], "");
        for method in operations.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let (code, answer) = site.request(&method, &path, Some(&token[1..])).unwrap();
            let is_open =
                operations[method.to_lowercase()]["security"].as_array().unwrap().contains(&json!({}));
            assert!(is_open == (code != 401) && (method == "GET" || !is_open), "{method} {path}");
            assert!(!answer.to_string().contains(&token[1..]) && answer["error"] != "there is no such route");
            changes += usize::from(code == 401);
        }
    }
    assert!(changes >= 45 && !site.log().contains(&token[1..]));
    for reference in document.to_string().split("\"$ref\":\"#").skip(1) {
        let pointer = reference.split('"').next().unwrap();
        assert!(document.pointer(pointer).is_some(), "{pointer}");
    }
}

#[test]
fn the_token_is_private_and_a_reload_takes_a_new_one() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let (path, old, new) = (site.path("state/admin.token"), token(&site), "a-token-of-the-operators-own");
    let mode = || fs::metadata(&path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(), 0o600);
    fs::write(&path, format!("{new}\n")).unwrap();
    fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    let reload = |token| site.request("POST", "/api/v1/reload", Some(token)).unwrap().0;
    assert_eq!([reload(new), reload(&old), reload(&old), reload(new)], [401, 204, 401, 204]);
    assert_eq!(mode(), 0o600);
}

/// Answers each request with what `answer` makes of its head while `command` runs. Returns all the heads too.
fn overhear(
    socket: &TcpListener,
    command: &mut Command,
    answer: impl Fn(&str) -> Vec<u8>,
) -> (Output, String) {
    socket.set_nonblocking(true).unwrap();
    thread::scope(|scope| {
        let (running, mut heard) = (scope.spawn(|| command.output().unwrap()), String::new());
        wait_for("the command", || {
            if let Ok((mut stream, _)) = socket.accept() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head = String::from_iter(lines.take_while(|it| !it.is_empty()).map(|it| it + "\r\n"));
                let _ = stream.write_all(&answer(&head));
                heard += &head.to_lowercase();
            }
            running.is_finished().then_some(())
        });
        (running.join().unwrap(), heard)
    })
}

fn command_at(site: &Site, address: SocketAddr, subcommand: &str) -> Command {
    let mut command = rocewell();
    command
        .args([subcommand, "--admin", &address.to_string(), "--token-file"])
        .arg(site.path("state/admin.token"));
    command
}

#[test]
fn the_commands_present_nothing_to_what_has_the_port_while_the_appliance_is_down() {
    let site = site(&[]);
    serve(&site).stop();
    let [socket, elsewhere] = [9420, 9421].map(|port| TcpListener::bind(site.address(port)).unwrap());
    let redirect = format!("307 Moved\r\nLocation: http://{}/", site.address(9421));
    for (subcommand, status) in [("status", "200 OK"), ("reload", "200 OK"), ("reload", &redirect)] {
        let mut command = command_at(&site, site.address(9420), subcommand);
        command.env("ALL_PROXY", format!("http://{}", site.address(9421))).env("NO_PROXY", "");
        let answer = format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{{}}");
        let (output, heard) = overhear(&socket, &mut command, |_| answer.clone().into());
        assert!(
            heard.starts_with("get") && !heard.contains("authorization") && !heard.contains(&token(&site))
        );
        assert!(subcommand == "status" || refusal(output).contains("is not the appliance"));
    }
    elsewhere.set_nonblocking(true).unwrap();
    assert_eq!(elsewhere.accept().unwrap_err().kind(), io::ErrorKind::WouldBlock);
}

#[test]
fn a_tunnel_must_be_a_trusted_users_and_what_it_sees_ends_with_the_control_process() {
    let site = site(&[]);
    let appliance = serve(&site);
    let through = |socket: TcpListener| {
        overhear(&socket, &mut command_at(&site, socket.local_addr().unwrap(), "reload"), |head| {
            let (mut stream, mut answer) = (TcpStream::connect(site.address(9420)).unwrap(), Vec::new());
            write!(stream, "{head}\r\n").unwrap();
            io::copy(&mut stream, &mut answer).unwrap();
            answer
        })
    };
    let (output, heard) = through(TcpListener::bind(site.address(9421)).unwrap());
    assert!(output.status.success() && !heard.contains(&token(&site)), "{output:?}");
    let ticket = heard.split("bearer ").nth(1).and_then(|rest| rest.lines().next());
    let reload = || site.request("POST", "/api/v1/reload", ticket).unwrap().0;
    assert_eq!(reload(), 204);
    appliance.crash("control");
    assert_eq!(reload(), 401);

    // Only root can give a socket away.
    let socket = TcpListener::bind(site.address(9422)).unwrap();
    if std::os::unix::fs::fchown(&socket, Some(54321), None).is_ok() {
        let (output, heard) = through(socket);
        assert!(refusal(output).contains("another user's program") && !heard.contains("authorization"));
    }
}

#[test]
fn on_loopback_the_host_header_must_be_loopback() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let code = |host: &str| {
        exchange(&site, format!("GET /api/v1/status HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes()).0
    };
    assert_eq!(["LocalHost", "localhost:1", "127.0.0.1:9420", "[::1]:9420"].map(code), [200; 4]);
    assert_eq!(
        ["example.com", "localhost.example.com", "127.0.0.1.example.com", "192.0.2.1", ""].map(code),
        [403; 5]
    );
}

#[test]
fn tls_serves_a_certificate_that_a_reload_replaces() {
    let site = Site::new(&["tls_cert_file = 'cert.pem'\ntls_key_file = 'key.pem'\n"]);
    let issue = |trusted_as: &str| {
        let issued = rcgen::generate_simple_self_signed([site.ip.to_string()]).unwrap();
        fs::write(site.path("key.pem"), issued.signing_key.serialize_pem()).unwrap();
        for name in ["cert.pem", trusted_as] {
            fs::write(site.path(name), issued.cert.pem()).unwrap();
        }
    };
    let run = |subcommand: &str, trusted: &str| {
        let mut command = rocewell();
        command.args([subcommand, "--admin", &format!("https://{}", site.address(9420))]);
        command
            .arg("--token-file")
            .arg(site.path("state/admin.token"))
            .arg("--ca-file")
            .arg(site.path(trusted));
        command.output().unwrap()
    };
    assert!(refusal(site.command("serve").output().unwrap()).contains("cert.pem"));
    issue("first.pem");
    let _appliance = site.spawn();
    wait_for("the API", || run("status", "first.pem").status.success().then_some(()));
    assert_eq!(site.request("GET", "/healthz", None).unwrap().0, 400);
    assert!(refusal(site.admin(&["reload"])).contains("speaks HTTPS only"));

    fs::write(site.path("key.pem"), "-----BEGIN PRIVATE KEY-----secret\n").unwrap();
    let said = refusal(run("reload", "first.pem"));
    assert!(said.contains("key.pem") && !said.contains("secret") && !site.log().contains("secret"), "{said}");
    issue("second.pem");
    assert!(refusal(run("status", "second.pem")).contains("certificate"));
    assert!(run("reload", "first.pem").status.success() && run("status", "second.pem").status.success());
}

fn file_at(path: impl serde::Serialize) -> Value {
    json!({ "name": "a", "backend": "file", "path": path, "size": 4096 })
}

#[test]
fn no_path_leads_out_of_data_dirs() {
    let site = site(&[]);
    fs::create_dir(site.path("data-other")).unwrap();
    fs::write(site.path("data-other/present"), [7; 4096]).unwrap();
    for (link, target) in
        [("directory", "data-other"), ("file", "data-other/present"), ("dangling", "data-other/new")]
    {
        symlink(site.path(target), site.path("data").join(link)).unwrap();
    }
    let _appliance = serve(&site);
    for path in
        [site.path("data-other/new"), site.path("data/../data-other/new"), "../data-other/present".into()]
    {
        refused(&site, "POST volumes", file_at(path), (400, "path", "inside data_dirs"));
    }
    for path in ["directory/new", "directory/present", "file", "dangling"] {
        refused(&site, "POST volumes", file_at(path), (400, "path", "symbolic link"));
    }
    refused(&site, "POST volumes", file_at("."), (400, "path", "neither"));
    refused(&site, "POST volumes", file_at("a\0b"), (400, "path", "control characters"));
    assert_eq!(fs::read_dir(site.path("data-other")).unwrap().count(), 1);

    rewrite(&site, |text| text.replace("['data']", "['.']"));
    done(&site, "POST reload", NONE);
    let own =
        ["state.json", "state.json.new", "admin.token", "monitor.token", "audit/changes.jsonl", "audit/new"];
    fs::create_dir_all(site.path("state/reservations")).unwrap();
    for path in own
        .iter()
        .chain(&["reservations/new"])
        .map(|name| format!("state/{name}"))
        .chain(["rocewell.toml".into()])
    {
        refused(&site, "POST volumes", file_at(path), (400, "path", "appliance's own"));
    }
    rewrite(&site, |text| text.replace("['.']", "[]"));
    done(&site, "POST reload", NONE);
    refused(&site, "POST volumes", file_at(site.path("data/a")), (400, "path", "no data_dirs"));
}

#[test]
fn a_link_that_appears_after_the_check_is_not_followed_either() {
    let site = site(&[]);
    fs::create_dir(site.path("data/inner")).unwrap();
    let appliance = serve(&site);
    done(&site, "POST volumes", file_at("inner/a"));
    fs::rename(site.path("data/inner"), site.path("outside")).unwrap();
    symlink(site.path("outside"), site.path("data/inner")).unwrap();
    appliance.crash("dataplane");
    let volume = done(&site, "GET volumes/a", NONE);
    assert!(
        volume["state"] == "offline" && volume["reason"].to_string().contains("symbolic link"),
        "{volume}"
    );
    refused(&site, "DELETE volumes/a?delete_file=true", NONE, (409, "delete_file", "symbolic link"));

    fs::rename(site.path("outside/a"), site.path("data/moved")).unwrap();
    done(&site, "PATCH volumes/a", json!({ "path": "moved" }));
    let moved = appliance.status_when("the volume", |status| status["volumes"][0]["state"] == "online");
    assert_eq!(moved["volumes"][0]["uuid"], volume["uuid"]);
}
