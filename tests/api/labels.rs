//! Labels, and the lists that filter by them.

use std::io::{Read, Write};
use std::net::TcpStream;

use support::operator::*;

use crate::kinds::*;

#[test]
fn every_kind_keeps_its_labels_and_is_listed_by_them() {
    let site = site(&[]);
    let appliance = serve(&site);
    let routes = make_one_of_each(&site);
    let labels = |route: &str| json!({ "example.com/own": route, "note": "a=b & \"é\"", "empty": "" });
    for route in &routes {
        assert_eq!(get(&site, route)["labels"], json!({}), "{route}");
        done(&site, &format!("PATCH {route}"), json!({ "labels": { "old": "" } }));
        done(&site, &format!("PATCH {route}"), json!({ "labels": labels(route) }));
    }
    appliance.stop();
    let _appliance = serve(&site);
    for route in &routes {
        let list = route.split('/').next().unwrap();
        let found = |query: &str| get(&site, &format!("{list}?label=example.com/own={route}{query}"));
        assert_eq!(
            Value::from_iter(found("").as_array().unwrap().iter().map(|it| it["labels"].clone())),
            json!([labels(route)])
        );
        let counts = [
            "&label=note",
            "&label=empty=",
            "&label=note=a%3Db+%26+%22%C3%A9%22",
            "&label=note=",
            "&label=old",
        ];
        assert_eq!(counts.map(|query| length(&found(query))), [1, 1, 1, 0, 0], "{route}");
        for _ in 0..2 {
            assert_eq!(
                done(&site, &format!("PATCH {route}"), json!({ "labels": null }))["labels"],
                json!({})
            );
        }
    }
}

#[test]
fn a_bad_label_or_filter_is_refused() {
    let site = site(&[]);
    let _appliance = serve(&site);
    create_volume(&site, "a", "ram");
    refused(
        &site,
        "PATCH volumes/a",
        json!({ "labels": { "a b": "" } }),
        (400, "labels", "not a label's key"),
    );
    refused(&site, "PATCH volumes/a", json!({ "labels": { "a": 1 } }), (400, "labels.a", "text in quotes"));
    refused(&site, "GET volumes?label=", NONE, (400, "label", "not a label's key"));
    refused(&site, "GET volumes?labels=a", NONE, (400, "labels", "no filter"));
}

#[test]
fn a_label_reopens_nothing() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let mut routes = make_one_of_each(&site);
    done(&site, "PUT listeners/r", json!({ "protocol": "nvme-rdma", "address": site.address(4421) }));
    routes.push("listeners/r".to_owned());
    let hosts =
        Transport::BOTH.map(|transport| Host { address: site.address(4421), ..Host::new(&site, transport) });
    let mut controllers = hosts.map(|host| host.connect("e"));
    let mut queues = controllers.each_mut().map(Controller::io_queue);
    let mut s3 = TcpStream::connect(site.address(9000)).unwrap();
    s3.write_all(b"GET /bucket HTTP/1.1\r\nHost: localhost\r\n").unwrap();
    let openings = || ["is online", " is on "].map(|words| site.log().matches(words).count());
    let before = openings();

    for route in &routes {
        done(&site, &format!("PATCH {route}"), json!({ "labels": { "a": "b" } }));
        done(&site, &format!("PUT {route}"), merged(&get(&site, route), json!({ "labels": {} })));
    }
    queues.iter_mut().for_each(|queue| drop(queue.write(1, 0, &pattern(1, BLOCK)).ok()));
    let mut answer = [0; 12];
    s3.write_all(b"\r\n").and_then(|()| s3.read_exact(&mut answer)).unwrap();
    assert_eq!((&answer, openings()), (b"HTTP/1.1 403", before));
}
