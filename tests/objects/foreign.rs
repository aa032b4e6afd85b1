//! Requests that other servers would not take for a plain PUT. The foreign tokens are in `channels`.

use std::io::{Read, Write};
use std::net::TcpStream;

use support::s3::*;

#[test]
fn a_body_that_is_to_come_another_way_or_to_be_unpacked_is_never_stored() {
    let site = s3_site(&[]);
    let (_appliance, api, with) =
        (serve(&site), api(&site, "writer"), |name, value| Headers::default().with(name, value));
    api.put("key", b"old");
    let part = format!("PUT /models/key?partNumber=1&uploadId={}", begin_upload(&api, "key"));
    for (name, value, body, status, cause) in [
        ("x-rdma-info", "any", "", 501, "send the request without RDMA"),
        ("x-amz-meta-rdma-descriptor", "any", "", 501, "send the request without RDMA"),
        ("x-amz-meta-snowball-auto-extract", "true", "a tar", 501, "not unpacked"),
        ("x-goog-copy-source", "models/other", "", 501, "x-goog-copy-source"),
        ("x-copy-from", "models/other", "", 501, "x-copy-from"),
        ("content-range", "bytes 1-1/3", "x", 400, "takes no range"),
        ("range", "bytes=-1-", "x", 400, "takes no range"),
    ] {
        for request in ["PUT /models/key", &part] {
            api.attempt(request, &with(name, value), body.as_bytes()).unwrap().expect(status, cause);
        }
    }
    api.call(&format!("{part}&x-rdma-info=any"), &Headers::default())
        .expect(501, "send the request without RDMA");
    api.call("POST /models/key?uploads=", &with("x-amz-meta-snowball-auto-extract", "true"))
        .expect(501, "not unpacked");
    api.call("GET /models/key", &with("x-minio-extract", "true")).expect(501, "not unpacked");
    let (mut stream, mut answer) = (TcpStream::connect(api.address).unwrap(), [0; 12]);
    stream
        .write_all(
            b"PUT /models/key HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        )
        .unwrap();
    stream.read_exact(&mut answer).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 501");
    assert_eq!((api.get("key"), stored_bytes(&site)), (b"old".to_vec(), 0));

    for (name, value) in [("x-amz-meta-rdma-nodes", "8"), ("x-amz-meta-snowball-auto-extract", "false")] {
        api.attempt("PUT /models/key", &with(name, value), b"new").unwrap().ok();
        assert_eq!(api.call("GET /models/key", &Headers::default()).header(name), value);
    }
    for name in ["x-amz-meta-boardmaker", "x-amz-meta-boardmaker-info", "x-amz-meta-rdma-nic", "x-boardmaker"]
    {
        api.attempt("PUT /models/empty", &with(name, "any"), b"").unwrap().ok();
    }
}
