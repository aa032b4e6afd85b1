//! The statistics and the access log agree with what clients did.

use std::fs;
use std::io::Write;
use std::sync::Arc;

use arrow_array::{ArrayRef, Int64Array, RecordBatch};
use arrow_ipc::writer::StreamWriter;
use rocewell::Memory;
use rocewell::arrow::{Bodies, Stream};
use rocewell::object::Options;
use support::s3::*;

const LOG: &str = "state/audit/access.jsonl";
/// An Arrow stream's last message.
const END_OF_STREAM: [u8; 8] = [0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0];

/// A request is counted just after its answer has left.
pub fn s3_after(appliance: &Appliance<'_>, requests: u64) -> Value {
    wait_for("the requests to be counted", || {
        let s3 = appliance.stats()["s3"].take();
        let kinds = s3["commands"].as_object().unwrap().values();
        (kinds.map(|kind| kind["operations"].as_u64().unwrap()).sum::<u64>() == requests).then_some(s3)
    })
}

/// Each operation's name and transport, with its requests, bytes and errors.
fn rows(scope: &Value) -> Vec<String> {
    let operations = scope["operations"].as_object().unwrap().iter();
    let rows = operations.flat_map(|(name, by)| by.as_object().unwrap().iter().map(move |row| (name, row)));
    rows.map(|(name, (by, it))| format!("{name} {by} {} {} {}", it["operations"], it["bytes"], it["errors"]))
        .collect()
}

fn lines_after(site: &Site, appliance: &Appliance<'_>, logged: u64) -> Vec<Value> {
    wait_for("the access log", || (appliance.stats()["s3"]["logged"] == logged).then_some(()));
    let text = fs::read_to_string(site.path(LOG)).unwrap();
    assert!(text.bytes().all(|byte| byte == b'\n' || (b' '..=b'~').contains(&byte)), "{text}");
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_path_counts_for_its_bucket_and_its_key() {
    let site = s3_site(&[]);
    let (appliance, writer, reader) = (serve(&site), api(&site, "writer"), api(&site, "reader"));
    let mut peer = soft_peer(1 << 20);
    writer.put("http", &random(100_000));
    reader.get("http");
    reader.call("GET /models/absent", &Headers::default()).expect(404, "NoSuchKey");
    reader.call("DELETE /models/http", &Headers::default()).expect(403, "AccessDenied");
    peer.put_by_session(&writer, "/models/session", &random(3000));
    peer.get_by_session(&reader, "/models/session", 1000, 2000);
    let channel = peer.connect(&reader);
    let lent = peer.lend(&channel, 1 << 20);
    peer.request(&reader, "GET /models/http", &lent).ok();

    let s3 = s3_after(&appliance, 10);
    let (bucket, keys) = (&s3["buckets"]["models"], &s3["keys"]);
    let reads = ["DeleteObject http 1 0 1", "GetObject http 2 100000 1", "GetObject rdma 2 102000 0"];
    let writes = ["PutObject http 1 100000 0", "PutObject rdma 1 3000 0"];
    let [connect, prepare] = ["RdmaConnect http 1 0 0", "RdmaPrepare http 1 0 0"];
    assert_eq!(rows(&keys["reader"]), [&reads[..], &[connect, prepare]].concat());
    assert_eq!(rows(&keys["writer"]), [&writes[..], &[prepare]].concat());
    assert_eq!(rows(bucket), [&reads[..], &writes, &["RdmaPrepare http 2 0 0"]].concat());
    assert_eq!(s3["errors"], json!({ "AccessDenied": 1, "NoSuchKey": 1 }));
    assert_eq!(
        [&bucket["objects"], &bucket["bytes"], &s3["commands"]["read"]["bytes"]],
        [2, 103_000, 202_000]
    );
    assert_ne!(bucket["commands"]["write"]["latency_nanoseconds"], 0);

    let metrics = appliance.get("/metrics");
    for sample in [
        r#"s3_requests_total{operation="GetObject",transport="rdma"} 2"#,
        r#"s3_error_codes_total{code="NoSuchKey"} 1"#,
        r#"bucket_bytes_total{bucket="models",operation="PutObject",transport="rdma"} 3000"#,
        r#"bucket_latency_seconds_count{bucket="models",kind="read"} 4"#,
        r#"bucket_size_bytes{bucket="models"} 103000"#,
        r#"access_key_errors_total{access_key="reader",operation="DeleteObject",transport="http"} 1"#,
    ] {
        assert!(metrics.as_str().unwrap().contains(&format!("\nrocewell_{sample}\n")), "{sample}: {metrics}");
    }
    let tables = String::from_utf8(site.admin(&["stats"]).stdout).unwrap();
    let words = Vec::from_iter(tables.split_whitespace()).join(" ");
    for row in ["models 2 100.5KiB 4 2 3 202kB 103kB 2", "writer 0 2 1 0B 103kB 0", "PutObject rdma 1 3kB 0"]
    {
        assert!(words.contains(row), "{row}: {tables}");
    }
    for route in ["/api/v1/stats", "/metrics"] {
        let public = site.request("GET", route, None).unwrap().1.to_string();
        assert!(public.contains("models") && !public.contains("writer"), "{public}");
    }
    assert!(!site.path(LOG).exists());
}

#[test]
fn an_arrow_stream_is_a_request() {
    let site = s3_site(&[DIRECT_LISTENER, "access_log = true\n"]);
    let (appliance, memory) = (serve(&site), Memory::new(1 << 20).unwrap());
    let batch = RecordBatch::try_from_iter([("n", Arc::new(Int64Array::from(vec![1])) as ArrayRef)]).unwrap();
    let mut table = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    table.write(&batch).unwrap();
    table.finish().unwrap();
    api(&site, "writer").put("table", table.get_ref());
    for (key, secret) in [("table", SECRET), ("absent", SECRET), ("table", "wrong")] {
        let url = format!("arrow://{}/models/{key}", site.address(4430));
        let stream = Stream::open(&url, &memory, &Options::new("reader", secret), Bodies::Inline);
        let batches = stream.ok().and_then(|stream| stream.into_batches().ok()).map(Iterator::count);
        assert_eq!(batches, ((key, secret) == ("table", SECRET)).then_some(1));
    }
    let s3 = s3_after(&appliance, 4);
    let bytes = table.get_ref().strip_suffix(&END_OF_STREAM).unwrap().len();
    assert_eq!(rows(&s3["keys"]["reader"]), [format!("ArrowStream rdma 2 {bytes} 1")]);
    assert_eq!(s3["errors"], json!({ "AccessDenied": 1, "NotFound": 1 }));
    let lines = lines_after(&site, &appliance, 3);
    assert!(lines.iter().any(|line| line["key"] == "absent" && line["status"] == 404), "{lines:?}");
}

#[test]
fn only_names_of_the_config_have_figures() {
    let site = s3_site(&[]);
    let (appliance, none) = (serve(&site), Headers::default());
    let forger = Api { secret: "wrong", ..api(&site, "writer") };
    forger.call("GET /models/key", &none).expect(403, "SignatureDoesNotMatch");
    api(&site, "claimed").call("GET /models/key", &none).expect(403, "InvalidAccessKeyId");
    api(&site, "reader").call("GET /claimed/key", &none).expect(404, "NoSuchBucket");
    let s3 = s3_after(&appliance, 3);
    assert_eq!(rows(&s3), ["GetObject http 1 0 1", "Unknown http 2 0 2"]);
    assert_eq!([rows(&s3["keys"]["writer"]), rows(&s3["buckets"]["models"])], [[""; 0]; 2]);
    assert_eq!(
        s3["errors"],
        json!({ "InvalidAccessKeyId": 1, "NoSuchBucket": 1, "SignatureDoesNotMatch": 1 })
    );
    assert!(!format!("{s3}{}", appliance.get("/metrics")).contains("claimed"));
}

#[test]
fn a_download_that_is_abandoned_is_an_error() {
    let site = s3_site(&[]);
    let (appliance, writer) = (serve(&site), api(&site, "writer"));
    writer.put("large", &vec![0; 64 << 20]);
    let mut stream = writer.dial();
    stream.write_all(&writer.head("GET /models/large", &Headers::default())).unwrap();
    Response::read_head(&mut stream).ok();
    wait_for("one connection", || (appliance.stats()["s3"]["connections"] == 1).then_some(()));
    assert_eq!(appliance.stats()["s3"]["requests_in_progress"], 1);
    drop(stream);
    assert_eq!(s3_after(&appliance, 2)["errors"], json!({ "IncompleteResponse": 1 }));
}

#[test]
fn the_access_log_is_switched_while_it_runs_and_holds_text_but_no_secret() {
    let site = s3_site(&[]);
    let (appliance, writer, none) = (serve(&site), api(&site, "writer"), Headers::default());
    let config = fs::read_to_string(site.path("rocewell.toml")).unwrap();
    let switch = |is_on: bool| {
        let config = config.replace("protocol = 's3'", &format!("protocol = 's3'\naccess_log = {is_on}"));
        fs::write(site.path("rocewell.toml"), config).unwrap();
        assert!(site.admin(&["reload"]).status.success());
    };
    writer.put("before", b"");
    s3_after(&appliance, 1);
    switch(true);
    let answer = writer.put("%22%7D%0A%1B%C2%9B%E2%80%AE%F0%9F%98%80", b"body");
    s3_after(&appliance, 2);
    api(&site, SECRET)
        .call("GET /models/key%3FX-Amz-Signature%3Dabcdef", &none)
        .expect(403, "InvalidAccessKeyId");
    s3_after(&appliance, 3);
    switch(false);
    writer.put("between", b"");
    s3_after(&appliance, 4);
    switch(true);
    writer.call("GET /models/before?x-id=abcdef", &none).ok();

    let [put, refused, get] = &lines_after(&site, &appliance, 3)[..] else { panic!("not three lines") };
    let wanted = json!({
        "format": 1, "request_id": answer.header("x-amz-request-id"), "listener": "s3", "access_key": "writer",
        "authenticated": true, "operation": "PutObject", "transport": "http", "bucket": "models",
        "key": "\"}\n\x1b\u{9b}\u{202e}😀", "status": 200, "error": null, "received_bytes": 4,
    });
    wanted.as_object().unwrap().iter().for_each(|(field, value)| assert_eq!(&put[field], value, "{field}"));
    assert_eq!([&refused["error"], &refused["key"], &get["key"]], ["InvalidAccessKeyId", "key", "before"]);
    let all = fs::read_to_string(site.path(LOG)).unwrap() + &site.log();
    assert!(!all.contains(SECRET) && !all.contains("abcdef"), "{all}");
}

#[test]
fn a_log_that_cannot_be_written_fails_no_request_and_says_what_it_lacks() {
    let site = s3_site(&["access_log = true\n"]);
    let (appliance, writer) = (serve(&site), api(&site, "writer"));
    fs::create_dir_all(site.path(LOG)).unwrap();
    (0..5).for_each(|_| drop(writer.put("lost", b"")));
    wait_for("the losses", || (appliance.stats()["s3"]["unlogged"] == 5).then_some(()));
    assert_eq!(site.log().matches("access.jsonl\" cannot be written").count(), 1);
    fs::remove_dir(site.path(LOG)).unwrap();
    writer.put("kept", b"");
    let lines = lines_after(&site, &appliance, 1);
    assert_eq!([&lines[0]["dropped"], &lines[1]["key"]], [&json!(5), &json!("kept")]);
}
