//! The stable codes of errors.

use std::fs;

use support::operator::*;

use crate::kinds::*;

#[test]
fn each_refusal_has_its_code() {
    let site = site(&[SCRATCH]);
    let appliance = serve(&site);
    make_one_of_each(&site);
    done(&site, "PATCH exports/e", json!({ "listeners": ["l"] }));
    done(&site, "PUT pools/strict", json!({ "path": "strict" }));
    done(&site, "PUT buckets/left", json!({ "path": "left" }));
    done(&site, "DELETE buckets/left", NONE);
    fs::write(site.path("data/taken.img"), [1; 4096]).unwrap();
    let file = |path: &str, size: &str| json!({ "backend": "file", "path": path, "size": size });
    let twin = json!({ "backend": "null", "size": MIB, "uuid": get(&site, "volumes/ram")["uuid"] });
    for (request, body, wanted) in [
        ("PUT volumes/a", json!({ "size": "x" }), (400, "invalid", "size")),
        ("PUT volumes", NONE, (405, "invalid", "")),
        ("GET nothing", NONE, (404, "not_found", "")),
        ("DELETE volumes/a", NONE, (404, "not_found", "")),
        ("DELETE snapshots/a", NONE, (404, "not_found", "")),
        ("PATCH buckets/absent", json!({}), (404, "not_found", "")),
        ("DELETE volumes/scratch", NONE, (409, "declared", "")),
        ("DELETE volumes/ram", NONE, (409, "in_use", "")),
        ("DELETE listeners/l", NONE, (409, "in_use", "")),
        ("DELETE pools/p", NONE, (409, "in_use", "")),
        ("PUT volumes/a", file("taken.img", "1MiB"), (409, "clash", "path")),
        ("PUT volumes/a", twin, (409, "clash", "uuid")),
        ("PUT buckets/other", json!({ "path": "left" }), (409, "clash", "path")),
        ("PATCH buckets/bucket", json!({ "path": "/elsewhere" }), (409, "clash", "path")),
        ("PUT volumes/a", file("a.img", "8TiB"), (400, "no_space", "size")),
        ("PUT volumes/a", json!({ "backend": "ram", "size": "1PiB" }), (400, "no_space", "size")),
        ("PUT volumes/a", json!({ "pool": "strict", "size": "8TiB" }), (409, "no_space", "size")),
        ("PATCH volumes/plain", json!({ "size": "8TiB" }), (400, "no_space", "size")),
        ("PATCH volumes/ram", json!({ "size": "1PiB" }), (400, "no_space", "size")),
        ("PUT snapshots/s", json!({ "volume": "ram" }), (409, "unsupported", "volume")),
        ("POST volumes/ram/hand-over", NONE, (409, "unsupported", "")),
        ("POST volumes/ram/accept", NONE, (409, "conflict", "")),
    ] {
        refused_as(&site, request, body, wanted);
    }
    assert_eq!(site.request("POST", "/api/v1/reload", None).unwrap().1["code"], "unauthorized");
    assert_eq!(site.request("GET", "/api/v1/access-keys/k", None).unwrap().1["code"], "forbidden");

    fs::rename(site.path("data/plain.img"), site.path("data/away")).unwrap();
    appliance.crash("dataplane");
    appliance.status_when("the loss", |status| named(&status["volumes"], "plain")["state"] == "offline");
    refused_as(&site, "PATCH volumes/plain", json!({ "size": "2MiB" }), (409, "offline", "size"));
    refused_as(&site, "POST volumes/plain/accept", NONE, (409, "offline", ""));
    configure(
        &site,
        &[SCRATCH, "[[volume]]\nname = 'big'\nbackend = 'file'\npath = 'big.img'\nsize = '8TiB'\n"],
    );
    refused_as(&site, "POST reload", NONE, (400, "no_space", ""));
    fs::create_dir(site.path("state/state.json.new")).unwrap();
    refused_as(&site, "DELETE exports/e", NONE, (500, "internal", ""));
}

#[test]
fn the_manual_has_the_codes_of_the_openapi_document() {
    let site = site(&[]);
    let document = site.serve().get("/openapi.json");
    let code = &document["components"]["schemas"]["Error"]["properties"]["code"];
    let listed = code["enum"].as_array().or(code["oneOf"][0]["enum"].as_array()).unwrap();
    let manual = fs::read_to_string(repository().join("docs/reference/api.md")).unwrap();
    let table = manual.split_once("| `code` |").unwrap().1.split("\n\n").next().unwrap();
    assert_eq!(json!(Vec::from_iter(table.lines().filter_map(|row| row.split('`').nth(1)))), json!(listed));
}
