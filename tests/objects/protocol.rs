//! HTTP as clients speak it: what is ignored, what is refused, and what each error says.

use std::io::{Read, Write};
use std::time::{Duration, SystemTime};

use support::s3::*;

fn with(name: &str, value: impl ToString) -> Headers {
    Headers::default().with(name, value)
}

/// Sends bytes on a new connection.
fn send_raw(api: &Api, parts: &[&[u8]]) -> Response {
    let mut stream = api.dial();
    stream.write_all(&parts.concat()).unwrap();
    Response::read(&mut stream)
}

#[test]
fn a_header_or_parameter_is_refused_only_if_ignoring_it_would_change_the_result() {
    let site = s3_site(&[]);
    let (_appliance, api) = (serve(&site), api(&site, "writer"));
    api.put("key", b"old");
    api.call("GET /models?list-type=2", &with("x-amz-optional-object-attributes", "RestoreStatus"))
        .expect(200, "<Key>key</Key>");
    for (name, value) in [
        ("x-amz-server-side-encryption-customer-key", "a"),
        ("x-amz-object-lock-legal-hold", "ON"),
        ("x-amz-grant-read", "id=a"),
        ("x-amz-write-offset-bytes", "3"),
        ("x-amz-rename-source", "other"),
        ("x-amz-if-match-size", "4"),
        ("x-amz-expected-bucket-owner", "1"),
        ("x-amz-checksum-sha512", "AAAA"),
        ("x-amz-website-redirect-location", "other"),
    ] {
        api.attempt("PUT /models/key", &with(name, value), b"new").unwrap().expect(501, name);
    }
    api.call(
        "PUT /models/key",
        &with("x-amz-copy-source", "models/a").with("x-amz-copy-source-range", "bytes=0-1"),
    )
    .expect(501, "x-amz-copy-source-range");
    for request in
        ["PUT /models/key?partNumber=1", "PUT /models/key?x-amz-acl=public-read", "DELETE /models?new="]
    {
        api.call(request, &Headers::default()).expect(501, "not implemented");
    }
    assert_eq!(api.get("key"), b"old");

    for (name, value) in [
        ("x-amz-request-payer", "requester"),
        ("x-amz-object-lock-legal-hold", "OFF"),
        ("x-amz-bypass-governance-retention", "true"),
        ("x-amz-acl", "bucket-owner-read"),
        ("x-amz-not-invented-yet", "1"),
    ] {
        api.attempt("PUT /models/key?x-job=7", &with(name, value), name.as_bytes()).unwrap().ok();
        assert_eq!(api.get("key"), name.as_bytes());
    }
    let unsigned =
        |name| Api { unsigned: with(name, "a"), ..api.clone() }.call("PUT /models/key", &Headers::default());
    unsigned("x-amz-user-agent").ok();
    unsigned("x-amz-meta-added").expect(403, "is not signed");
}

#[test]
fn ranges_and_dates_are_taken_as_http_says_whether_signed_or_not() {
    let site = s3_site(&[]);
    let (_appliance, api) = (serve(&site), api(&site, "writer"));
    let target = "GET /models/a%20%2Bb?response-content-type=a%2Fb";
    api.put("a%20%2Bb", b"0123456789");
    for (name, value, status) in [
        ("range", "bytes=7-2", 200),
        ("range", "bytes=some", 200),
        ("range", "bytes=1-18446744073709551615", 206),
        ("range", "bytes=99999999999999999999-", 416),
        ("range", "bytes=0-1,4-5", 200),
        ("if-modified-since", "2099-01-05T08:00:00Z", 200),
        ("if-unmodified-since", "yesterday", 200),
        ("if-modified-since", "Mon, 5 Jan 2099 08:00:00 GMT", 304),
        ("if-modified-since", "Mon, 05 Jan 2099 08:00:00 +0000; length=10", 304),
        ("if-unmodified-since", "Sun, 05 Jan 2020 08:00:00 UTC", 412),
        ("if-unmodified-since", "Sunday, 05-Jan-20 08:00:00 GMT", 412),
        ("if-unmodified-since", "Sun Jan  5 08:00:00 2020", 412),
    ] {
        let body = if status == 200 { "0123456789" } else { "" };
        api.call(target, &with(name, value)).expect(status, body);
        Api { unsigned: with(name, value), ..api.clone() }
            .call(target, &Headers::default())
            .expect(status, body);
        // A request that is mended is signed again, which must not make a bad one good.
        Api { secret: "wrong", ..api.clone() }
            .call(target, &with(name, value))
            .expect(403, "SignatureDoesNotMatch");
        let old = Api { time: SystemTime::now() - Duration::from_secs(3600), ..api.clone() };
        old.call(target, &with(name, value)).expect(403, "RequestTimeTooSkewed");
    }
    let head = api.call("HEAD /models/a%20%2Bb", &with("range", "bytes=2-4")).expect(206, "");
    assert_eq!([head.header("content-range"), head.header("content-length")], ["bytes 2-4/10", "3"]);

    let copy = with("x-amz-copy-source", "models/a%20%2Bb");
    api.call(
        "PUT /models/copy",
        &copy.with("x-amz-copy-source-if-unmodified-since", "Sun, 5 Jan 2020 08:00:00 GMT"),
    )
    .expect(412, "");
    api.call("PUT /models/empty", &with("expires", "0")).ok();
    assert_eq!(
        api.call("GET /models/empty", &Headers::default()).header("expires"),
        "Thu, 01 Jan 1970 00:00:00 GMT"
    );
    api.call("GET /models/empty", &with("range", "bytes=0-8388607"))
        .expect(416, "<ActualObjectSize>0</ActualObjectSize>");
}

#[test]
fn every_error_has_a_message_and_an_id_and_a_limit_is_named() {
    let site = s3_site(&[]);
    let (_appliance, api, none) = (serve(&site), api(&site, "writer"), Headers::default());
    let delete = |bytes: usize| {
        let xml = "<Delete><Object><Key>key</Key></Object></Delete>";
        let xml = xml.replacen('>', &format!(">{}", " ".repeat(bytes - xml.len())), 1);
        api.attempt("POST /models?delete=", &none, xml.as_bytes()).unwrap()
    };
    let head_of = |bytes: usize| {
        let head = |filling| api.head("GET /models", &with("x-filling", "x".repeat(filling)));
        send_raw(&api, &[&head(bytes - head(0).len())])
    };
    assert_eq!(delete(4 << 20).ok().header("x-amz-request-id").len(), 16);
    head_of(256 << 10).ok();
    let wrong = Api { secret: "wrong", ..api.clone() }.call("GET /models", &none);
    let logged = format!("request_id={}", wrong.header("x-amz-request-id"));
    let mut ids = std::collections::HashSet::new();
    for (answer, status, message) in [
        (wrong, 403, "the signature is not that of this request"),
        (delete((4 << 20) + 1), 400, "an XML body may have 4 MiB"),
        (head_of((256 << 10) + 1), 431, "a request&apos;s head may have 256 KiB"),
        (send_raw(&api, &[b"GET / HTTP/1.1\r\nno colon\r\n\r\n"]), 400, "the request is not HTTP/1.1"),
        (api.call(&format!("GET /models/{}", "k".repeat(1025)), &none), 400, "a key may have 1,024 bytes"),
        (api.attempt("POST /models?delete=", &none, b"<a>").unwrap(), 400, "the body is not the XML"),
        (api.call("GET /models/absent", &none), 404, "there is no such key"),
    ] {
        let id = answer.header("x-amz-request-id").to_owned();
        answer
            .expect(status, &format!("<Message>{message}"))
            .expect(status, &format!("<RequestId>{id}</RequestId>"));
        assert!(ids.insert(id));
    }
    let line = wait_for("the log's line", || {
        site.log().lines().find(|line| line.contains(&logged)).map(str::to_owned)
    });
    assert!(
        ["SignatureDoesNotMatch", "access_key=writer", "peer=127."].iter().all(|it| line.contains(it)),
        "{line}"
    );
}

#[test]
fn requests_follow_each_other_on_a_connection_and_no_body_is_taken_for_one() {
    let site = s3_site(&[]);
    let (_appliance, api, none) = (serve(&site), api(&site, "writer"), Headers::default());
    let (large, delete) =
        (Vec::from_iter((0..251u8).cycle().take(17 << 20)), api.head("DELETE /models/small", &none));
    let chunked = with("x-amz-content-sha256", "STREAMING-UNSIGNED-PAYLOAD-TRAILER")
        .with("x-amz-decoded-content-length", large.len())
        .with("x-amz-trailer", "x-amz-checksum-crc32")
        .with("transfer-encoding", "chunked");
    // Python's zlib gives this checksum.
    let end = "\r\n0\r\nx-amz-checksum-crc32:6ivrQQ==\r\n\r\n";
    let chunk = |data: &[u8], end: &[u8]| [format!("{:x}\r\n", data.len()).as_bytes(), data, end].concat();
    let requests = [
        api.head("PUT /models/large", &chunked),
        chunk(&chunk(&large, end.as_bytes()), b"\r\n0\r\n\r\n"),
        api.head("PUT /models/small", &with("content-length", 5)),
        b"small".to_vec(),
        api.head("HEAD /models/large", &none),
        api.head("GET /models/large", &with("range", "bytes=1-")),
        api.head("GET /models/small", &none),
    ];
    let mut stream = api.dial();
    stream.write_all(&requests.concat()).unwrap();
    Response::read(&mut stream).ok();
    Response::read(&mut stream).ok();
    assert_eq!(Response::read_head(&mut stream).ok().header("content-length"), large.len().to_string());
    assert!(Response::read(&mut stream).expect(206, "").body == large[1..]);
    assert_eq!(Response::read(&mut stream).body, b"small");

    // The body of a refused request, which is itself a request, comes only after the refusal.
    stream.write_all(&api.head("PUT /absent/key", &with("content-length", delete.len()))).unwrap();
    assert_eq!(Response::read(&mut stream).header("connection"), "close");
    stream.write_all(&delete).unwrap();
    assert_eq!(stream.read(&mut [0]).unwrap_or(0), 0);
    assert_eq!(api.get("small"), b"small");
}

#[test]
fn a_host_under_one_of_the_domains_names_the_bucket() {
    let site = s3_site(&["domains = ['example.test', 'S3.Example.test']\n"]);
    let (_appliance, api) = (serve(&site), api(&site, "writer"));
    api.attempt("PUT /a/b", &with("host", "models.s3.example.test:9000"), b"hosted").unwrap().ok();
    for (host, request) in [
        ("MODELS.example.test.", "GET /a/b"),
        ("s3.example.test", "GET /models/a/b"),
        ("models.anexample.test", "GET /models/a/b"),
        ("[::1]:9000", "GET /models/a/b"),
    ] {
        api.call(request, &with("host", host)).expect(200, "hosted");
    }
    api.call("GET /?list-type=2", &with("host", "models.example.test")).expect(200, "<Key>a/b</Key>");
    api.call("GET /", &with("host", "example.test")).expect(200, "ListAllMyBucketsResult");
    api.call("GET /a/b", &with("host", "absent.example.test")).expect(404, "NoSuchBucket");
}

#[test]
fn a_page_of_long_keys_ends_early_and_the_next_goes_on_from_it() {
    let site = s3_site(&[]);
    let (_appliance, api) = (serve(&site), api(&site, "writer"));
    let name = |index: usize| format!("{index:03}{}{}", "%C3%A9".repeat(500), ["", "/"][index % 2]);
    (0..180).for_each(|index| drop(api.put(&name(index), b"")));
    let list = |marker: &str| {
        api.call(&format!("GET /models?delimiter=%2F&encoding-type=url&marker={marker}"), &Headers::default())
            .ok()
    };
    let first = list("");
    let marker = first.text().split_once("<NextMarker>").unwrap().1.split('<').next().unwrap();
    let second = list(&marker.replace('/', "%2F"));
    assert!(first.body.len() < 520 << 10 && second.text().contains("<IsTruncated>false"));
    let both = [first.text(), second.text()].concat();
    for index in 0..180 {
        assert_eq!(both.matches(&format!("<{}>{}<", ["Key", "Prefix"][index % 2], name(index))).count(), 1);
    }
}

#[test]
fn a_client_that_sends_all_of_a_large_body_still_hears_its_refusal() {
    let site = s3_site(&[]);
    let (appliance, api) = (serve(&site), Api { secret: "wrong", ..api(&site, "writer") });
    let head = api.head("PUT /models/key", &with("content-length", 100 << 20));
    let mut stream = api.dial();
    // A slow machine may not get it all across in the time that the server waits.
    _ = stream.write_all(&[head, vec![0; 100 << 20]].concat());
    Response::read(&mut stream).expect(403, "SignatureDoesNotMatch");
    assert_eq!(appliance.stats()["s3"]["evictions"], 0);
}
