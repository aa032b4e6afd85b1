//! ETags, If-Match and If-None-Match.

use support::operator::*;

use crate::kinds::*;

const STALE: &str = "If-Match: \"0\"";

fn if_match(site: &Site, request: &str, tag: &str, body: &Value) -> HttpAnswer {
    send_with(site, request, &[&format!("If-Match: {tag}")], body)
}

#[test]
fn of_many_changes_with_one_tag_one_wins() {
    let site = site(&[]);
    let _appliance = serve(&site);
    for route in make_one_of_each(&site) {
        let (tag, answer) = (etag(&site, &route), get(&site, &route));
        let outcomes = at_once(6, |number| {
            let labels = json!({ "labels": { "by": number.to_string() } });
            let (method, body) =
                if number % 2 == 0 { ("PATCH", labels) } else { ("PUT", merged(&answer, labels)) };
            let answer = if_match(&site, &format!("{method} {route}"), &tag, &body);
            (answer.status, answer.etag, answer.body["code"].to_string(), number)
        });
        assert_eq!((outcomes[0].0, outcomes[0].1.as_ref()), (200, Some(&etag(&site, &route))), "{route}");
        assert!(
            outcomes[1..].iter().all(|it| it.0 == 412 && it.2 == "\"precondition_failed\""),
            "{outcomes:?}"
        );
        assert_eq!(get(&site, &route)["labels"]["by"], outcomes[0].3.to_string());
    }
}

#[test]
fn every_change_to_a_resource_in_the_openapi_document_heeds_if_match() {
    let site = site(&[]);
    let appliance = serve(&site);
    let routes = make_one_of_each(&site);
    let (document, before, mut count) = (appliance.get("/openapi.json"), everything(&site), 0);
    for (path, operations) in document["paths"].as_object().unwrap() {
        let parts = Vec::from_iter(path.split('/').skip(3));
        let [list, _, rest @ ..] = &parts[..] else { continue };
        let Some(own) = routes.iter().find(|route| route.starts_with(&format!("{list}/"))) else { continue };
        let route =
            [&[own.as_str()], rest].concat().join("/").replace("{volume}", "ram").replace("{nqn}", HOST_NQN);
        let route = route.replace("{target}", "bucket?access=read");
        let body = if route.ends_with("rollback") { json!({ "snapshot": "s" }) } else { json!({}) };
        for method in operations.as_object().unwrap().keys().filter(|method| *method != "get") {
            let answer = send_with(&site, &format!("{} {route}", method.to_uppercase()), &[STALE], &body);
            assert_eq!(answer.status, 412, "{method} {route}: {}", answer.text);
            count += 1;
        }
    }
    assert!(count >= 30 && everything(&site) == before, "{count}");
    for route in routes.iter().rev() {
        assert_eq!(
            if_match(&site, &format!("DELETE {route}"), &etag(&site, route), &NONE).status,
            204,
            "{route}"
        );
    }
}

#[test]
fn stars_lists_and_weak_tags() {
    let site = site(&[]);
    let _appliance = serve(&site);
    let put = |header: &str| send_with(&site, "PUT exports/e", &[header], &json!({ "hosts": "any" })).status;
    assert_eq!(["If-Match: *", STALE, "If-None-Match: *", "If-None-Match: *"].map(put), [412, 412, 201, 412]);
    let tag = etag(&site, "exports/e");
    for (header, status) in [
        ("If-Match: *".to_owned(), 200),
        (format!("If-Match: \"a,b\", {tag} ,\"c\""), 200),
        (format!("{STALE}\r\nIf-Match: {tag}"), 200),
        ("If-Match: \"a,*,b\"".to_owned(), 412),
        (format!("If-Match: W/{tag}"), 412),
        (format!("If-None-Match: W/{tag}"), 412),
        ("If-None-Match: \"0\"".to_owned(), 200),
        (format!("If-Match: {}", tag.trim_matches('"')), 400),
        ("If-Match:".to_owned(), 400),
    ] {
        assert_eq!(put(&header), status, "{header}");
    }
}

#[test]
fn a_tag_outlasts_io_and_crashes_and_not_its_resource() {
    let site = site(&[]);
    let appliance = serve(&site);
    let routes = make_one_of_each(&site);
    let tags = || Vec::from_iter(routes.iter().map(|route| etag(&site, route)));
    let first = tags();
    let mut controller = Host::new(&site, Transport::Tcp).connect("e");
    controller.io_queue().write(1, 0, &pattern(1, BLOCK)).ok();
    assert_eq!(tags(), first);
    for process in ["control", "dataplane"] {
        appliance.crash(process);
        assert_eq!(tags(), first, "{process}");
    }

    for route in routes.iter().rev() {
        let query = [("volumes/plain", "?delete_file=true"), ("buckets/bucket", "?delete_objects=true")];
        let query = query.iter().find(|it| it.0 == route).map_or("", |it| it.1);
        done(&site, &format!("DELETE {route}{query}"), NONE);
    }
    make_one_of_each(&site);
    for ((route, old), new) in routes.iter().zip(first).zip(tags()) {
        let has_no_identity = route.starts_with("listeners") || route.starts_with("hosts");
        assert_eq!(old == new, has_no_identity, "{route}");
    }
}

#[test]
fn a_change_through_another_resource_changes_the_tag_and_a_guess_at_a_host_cannot_be_tried_against_it() {
    let site = site(&[]);
    let _appliance = serve(&site);
    make_one_of_each(&site);
    for (deleted, route) in
        [(format!("hosts/{HOST_NQN}"), "exports/e"), ("buckets/bucket".to_owned(), "access-keys/k")]
    {
        let (tag, answer) = (etag(&site, route), get(&site, route));
        done(&site, &format!("DELETE {deleted}"), NONE);
        assert_eq!(if_match(&site, &format!("PUT {route}"), &tag, &answer).status, 412, "{route}");
    }
    let anonymous = |request| exchange_at(site.address(9420), &http_request(request, None, &[], "")).etag;
    assert_eq!(["GET exports/e", "GET volumes/ram"].map(anonymous), [None, Some(etag(&site, "volumes/ram"))]);
}
