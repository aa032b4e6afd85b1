//! Bad requests name their field and cause, and change nothing.

use support::operator::*;

#[test]
fn bad_volumes() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let uuid = create_volume(&site, "a", "file")["uuid"].take();
    std::fs::write(site.path("data/tiny"), "x").unwrap();
    std::fs::hard_link(site.path("data/a.img"), site.path("data/twin")).unwrap();
    for (fields, refusal) in [
        (json!({ "name": "a" }), (409, "name", "exists already")),
        (json!({ "name": "../b" }), (400, "name", "not a name")),
        (json!({ "backend": "rma" }), (400, "backend", "did you mean \"ram\"")),
        (json!({ "blocksize": 512 }), (400, "blocksize", "did you mean `block_size`")),
        (json!({ "size": "1GB" }), (400, "size", "1000s or 1024s")),
        (json!({ "size": -1 }), (400, "size", "not a size")),
        (json!({ "size": 5000 }), (400, "size", "whole blocks")),
        (json!({ "size": null }), (400, "size", "needs a size")),
        (json!({ "size": "1PiB" }), (400, "size", "of the memory")),
        (json!({ "uuid": uuid }), (409, "uuid", "volume \"a\"")),
        (json!({ "path": "b.img" }), (400, "path", "has no path")),
        (json!({ "backend": "file", "path": "a.img" }), (400, "path", "used twice")),
        (json!({ "backend": "file", "path": "twin", "size": null }), (400, "path", "in use")),
        (json!({ "backend": "file", "path": "tiny", "size": null }), (400, "path", "less than one block")),
        (json!({ "backend": "file", "path": "absent/b.img" }), (400, "path", "No such file")),
        (json!({ "backend": "file", "path": "b.img", "size": null }), (400, "size", "give a size")),
    ] {
        refused(
            &site,
            "POST volumes",
            merged(&json!({ "name": "b", "backend": "ram", "size": "1 mib" }), fields),
            refusal,
        );
    }
    refused(&site, "POST volumes", json!({ "name": "b" }), (400, "backend", "there is no pool"));
    refused(&site, "PATCH volumes/a", json!({ "name": "b" }), (400, "name", "cannot be changed"));
    refused(
        &site,
        "PATCH volumes/a",
        json!({ "size": "2MiB", "block_size": 512 }),
        (400, "block_size", "in service"),
    );
    refused(&site, "PATCH volumes/b", json!({ "size": "2MiB" }), (404, "", "no volume \"b\""));
    refused(&site, "DELETE volumes/a?delete_files=true", NONE, (400, "", "delete_files"));
}

#[test]
fn bad_exports_and_listeners() {
    let site = site(&[SCRATCH]);
    let _appliance = serve(&site);
    for (fields, refusal) in [
        (json!({ "volumes": ["scratch", "gone"] }), (400, "volumes[1]", "no volume named \"gone\"")),
        (json!({ "volumes": [{ "name": "scratch", "nsid": 0 }] }), (400, "volumes[0].nsid", "from 1 to")),
        (json!({ "listeners": ["gone"] }), (400, "listeners[0]", "no listener")),
        (json!({ "hosts": ["m e"] }), (400, "hosts[0]", "not an NQN")),
        (json!({ "hosts": vec![HOST_NQN; 1025] }), (400, "hosts", "at most 1024")),
        (json!({ "nqn": nqn("scratch") }), (400, "nqn", "used twice")),
    ] {
        refused(&site, "POST exports", merged(&json!({ "name": "e", "hosts": "ANY" }), fields), refusal);
    }
    refused(&site, "POST exports", json!({ "name": "e" }), (400, "hosts", "missing"));
    let listener = json!({ "name": "l", "protocol": "nvme-tcp", "address": site.address(4421) });
    for (fields, refusal) in [
        (json!({ "address": site.address(4420) }), (400, "address", "overlaps")),
        (json!({ "address": "localhost" }), (400, "address", "not an IP address")),
        (json!({ "dscp": 64 }), (400, "dscp", "0 to 63")),
    ] {
        refused(&site, "POST listeners", merged(&listener, fields), refusal);
    }
    done(&site, "POST listeners", listener);
    done(&site, "POST exports", json!({ "name": "e", "hosts": "any", "listeners": ["l"] }));
    refused(&site, "DELETE listeners/l", NONE, (409, "", "export \"e\""));
    refused(&site, &format!("DELETE exports/e/hosts/{HOST_NQN}"), NONE, (409, "hosts", "any host"));
    refused(&site, "PATCH exports/e", json!({ "hosts": null }), (400, "hosts", "missing"));
    assert_eq!(length(&done(&site, "PATCH exports/e", json!({ "listeners": null }))["listeners"]), 3);
}

#[test]
fn bad_http() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let (deep, long) = (format!("{{\"a\":{}", "[".repeat(100_000)), " ".repeat((1 << 20) + 1));
    for (request, body, code, cause) in [
        ("POST volumes", "", 400, "not a JSON object"),
        ("POST volumes", "[\"a\", \"ram\"]", 400, "not a JSON object"),
        ("POST volumes", &deep, 400, "recursion limit"),
        ("POST volumes", &long, 413, "1048576"),
        ("GET volumes/%ff", "", 400, "UTF-8"),
        ("GET connections/x", "", 400, "`x`"),
        ("GET volume", "", 404, "no such route"),
        ("PUT volumes", "", 405, "no such method"),
    ] {
        let (found, answer) = send_text(&site, request, body);
        assert!(found == code && answer["error"].to_string().contains(cause), "{request}: {found} {answer}");
    }
    assert_eq!(send_text(&site, "POST hosts", &format!("\u{feff}{{\"nqn\": \"{HOST_NQN}\"}}\r\n")).0, 201);
}

#[test]
fn a_value_of_the_wrong_type_is_told_in_the_terms_of_json() {
    let site = site(&[SCRATCH]);
    let _appliance = serve(&site);
    let listener = json!({ "protocol": "nvme-tcp", "address": "127.0.0.1" });
    let (volume, export) = (json!({ "name": "v" }), json!({ "name": "e", "hosts": "any" }));
    for (list, base, field, value, cause) in [
        (
            "listeners",
            &listener,
            "dscp",
            json!("high"),
            "it must be a whole number from 0 to 4294967295, and not \"high\"",
        ),
        (
            "listeners",
            &listener,
            "dscp",
            json!(-1),
            "it must be a whole number from 0 to 4294967295, and not -1",
        ),
        ("listeners", &listener, "rdma", json!(1.5), "it must be true or false, and not 1.5"),
        (
            "listeners",
            &listener,
            "rdma_address",
            json!([]),
            "it must be an IP address in quotes, and not an array",
        ),
        ("volumes", &volume, "path", json!({}), "it must be a path in quotes, and not an object"),
        ("volumes", &volume, "uuid", json!(true), "it must be a UUID in quotes, and not true"),
        ("volumes", &volume, "read_only", NONE, "it must be true or false, and not null"),
        ("volumes", &volume, "labels", json!(["a"]), "it must be an object, and not an array"),
        ("volumes", &volume, "chosen", json!(7), "it must be an object, and not 7"),
        ("exports", &export, "volumes", json!("v"), "it must be an array, and not \"v\""),
    ] {
        refused(&site, &format!("POST {list}"), merged(base, json!({ field: value })), (400, field, cause));
    }
    refused(
        &site,
        "PUT exports/scratch/volumes/v?nsid=x",
        NONE,
        (400, "", "nsid: it must be a whole number"),
    );
    refused(&site, "POST reload?force=yes", NONE, (400, "", "force: it must be true or false"));
    refused(&site, "GET connections/x", NONE, (400, "", "`x` is not a whole number"));
}
