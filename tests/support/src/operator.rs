//! An operator with the token.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

pub use serde_json::{Value, json};

pub use crate::appliance::*;
pub use crate::host::*;

pub const MIB: u64 = 1 << 20;
pub const NONE: Value = Value::Null;

/// A site with both listeners, whose API may use the directory `data`.
pub fn site(parts: &[&str]) -> Site {
    let site = Site::new(&[]);
    fs::create_dir(site.path("data")).unwrap();
    configure(&site, parts);
    site
}

pub fn configure(site: &Site, parts: &[&str]) {
    site.configure(&[&[RDMA_LISTENER, TCP_LISTENER], parts].concat());
    rewrite(site, |text| format!("data_dirs = ['data']\n{text}"));
}

pub fn rewrite(site: &Site, edit: impl FnOnce(String) -> String) {
    let path = site.path("rocewell.toml");
    fs::write(&path, edit(fs::read_to_string(&path).unwrap())).unwrap();
}

pub fn token(site: &Site) -> String {
    fs::read_to_string(site.path("state/admin.token")).unwrap()
}

#[derive(Debug)]
pub struct HttpAnswer {
    pub status: u16,
    pub etag: Option<String>,
    pub text: String,
    /// Null if the text is not JSON.
    pub body: Value,
}

pub fn exchange_at(address: SocketAddr, request: &[u8]) -> HttpAnswer {
    let (mut stream, mut response) = (TcpStream::connect(address).unwrap(), Vec::new());
    // A refusal may come, and the connection be reset, before the whole request has been read.
    let _ = stream.write_all(request);
    let _ = stream.read_to_end(&mut response);
    let response = String::from_utf8(response).unwrap();
    let (head, text) = response.split_once("\r\n\r\n").expect("there is an answer");
    HttpAnswer {
        status: head[9..12].parse().unwrap(),
        etag: head.lines().find_map(|line| line.strip_prefix("etag: ")).map(str::to_owned),
        text: text.to_owned(),
        body: serde_json::from_str(text).unwrap_or(NONE),
    }
}

/// Sends these very bytes, and returns the status code and the JSON body.
pub fn exchange(site: &Site, request: &[u8]) -> (u16, Value) {
    let HttpAnswer { status, body, .. } = exchange_at(site.address(9420), request);
    (status, body)
}

/// `request` is such as "POST volumes". Each of `headers` is a whole line.
pub fn http_request(request: &str, token: Option<&str>, headers: &[&str], body: &str) -> Vec<u8> {
    let (method, route) = request.split_once(' ').unwrap();
    let bearer = token.map(|token| format!("Authorization: Bearer {token}"));
    let lines =
        String::from_iter(headers.iter().copied().chain(bearer.as_deref()).flat_map(|line| [line, "\r\n"]));
    let length = body.len();
    format!("{method} /api/v1/{route} HTTP/1.1\r\nHost: localhost\r\n{lines}Content-Length: {length}\r\n\r\n{body}").into()
}

pub fn send_text(site: &Site, request: &str, body: &str) -> (u16, Value) {
    exchange(site, &http_request(request, Some(&token(site)), &[], body))
}

pub fn send_with(site: &Site, request: &str, headers: &[&str], body: &Value) -> HttpAnswer {
    let body = if body.is_null() { String::new() } else { body.to_string() };
    exchange_at(site.address(9420), &http_request(request, Some(&token(site)), headers, &body))
}

#[track_caller]
pub fn etag(site: &Site, route: &str) -> String {
    send_with(site, &format!("GET {route}"), &[], &NONE).etag.expect("it has an ETag")
}

/// `object` with these fields in place of its own.
pub fn merged(object: &Value, fields: Value) -> Value {
    let mut object = object.clone();
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

pub fn send(site: &Site, request: &str, body: Value) -> (u16, Value) {
    let HttpAnswer { status, body, .. } = send_with(site, request, &[], &body);
    (status, body)
}

/// The answer to a request that must be in effect when it is answered.
#[track_caller]
pub fn done(site: &Site, request: &str, body: Value) -> Value {
    let (code, answer) = send(site, request, body);
    assert!(matches!(code, 200 | 201 | 204), "{request}: {code} {answer}");
    answer
}

/// The request must get this code, field and cause, and change neither what is served nor what is saved.
#[track_caller]
pub fn refused(site: &Site, request: &str, body: Value, (code, field, cause): (u16, &str, &str)) {
    let before = everything(site);
    let (found, answer) = send(site, request, body);
    let is_told = answer["error"].as_str().unwrap_or_default().contains(cause);
    assert!(
        found == code && answer["field"].as_str().unwrap_or_default() == field && is_told,
        "{request}: {found} {answer}"
    );
    assert_eq!(everything(site), before, "{request}");
}

/// The request must get this status, stable code and field, and change neither what is served nor what is saved.
#[track_caller]
pub fn refused_as(site: &Site, request: &str, body: Value, wanted: (u16, &str, &str)) {
    let before = everything(site);
    let (status, answer) = send(site, request, body);
    let text = |key: &str| answer[key].as_str().unwrap_or_default();
    assert_eq!((status, text("code"), text("field")), wanted, "{request}: {answer}");
    assert_eq!(everything(site), before, "{request}");
}

pub fn everything(site: &Site) -> ([Value; 4], Option<String>) {
    let mut lists =
        ["volumes", "exports", "hosts", "listeners"].map(|list| done(site, &format!("GET {list}"), NONE));
    // The dataplane measures it in its own time.
    lists[0].as_array_mut().unwrap().iter_mut().for_each(|volume| volume["allocated"] = NONE);
    (lists, fs::read_to_string(site.path("state/state.json")).ok())
}

/// A volume of 1 MiB. A file is `data/NAME.img`.
#[track_caller]
pub fn create_volume(site: &Site, name: &str, backend: &str) -> Value {
    let path = (backend == "file").then(|| format!("{name}.img"));
    done(site, "POST volumes", json!({ "name": name, "backend": backend, "size": "1MiB", "path": path }))
}

/// The export `e`, for any host.
#[track_caller]
pub fn create_export(site: &Site, volumes: &[&str]) -> Value {
    done(site, "POST exports", json!({ "name": "e", "volumes": volumes, "hosts": "any" }))
}

pub fn length(list: &Value) -> usize {
    list.as_array().unwrap().len()
}
