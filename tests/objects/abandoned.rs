//! Changes whose clients have given them up, which must not undo what those clients do next.

use std::io::Write;
use std::net::Shutdown;

use rustix::process::Signal;

use support::s3::*;

#[test]
fn no_change_is_committed_after_its_client_has_closed() {
    let site = s3_site(&[]);
    let (appliance, api) = (serve(&site), api(&site, "writer"));
    api.put("key", b"kept");
    api.put("source", b"copied");
    let (id, none) = (begin_upload(&api, "key"), Headers::default);
    let part = api.put(&format!("key?partNumber=1&uploadId={id}"), b"part");
    let part = format!("<Part><PartNumber>1</PartNumber><ETag>{}</ETag></Part>", part.header("etag"));
    let parts = format!("<CompleteMultipartUpload>{part}</CompleteMultipartUpload>");
    let changes = [
        ("PUT /models/key", none(), "put", 409),
        ("PUT /models/key", none().with("x-amz-copy-source", "/models/source"), "", 409),
        (&format!("POST /models/key?uploadId={id}"), none(), &parts, 409),
        ("DELETE /models/key", none(), "", 409),
        ("POST /models?delete=", none(), "<Delete><Object><Key>key</Key></Object></Delete>", 200),
    ];
    let control = appliance.pid("control");
    for (request, headers, body, status) in changes {
        signal(control, Signal::STOP);
        let mut stream = api.dial();
        stream.write_all(&api.head(request, &headers.with("content-length", body.len()))).unwrap();
        stream.write_all(body.as_bytes()).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        signal(control, Signal::CONT);
        Response::read(&mut stream).expect(status, "OperationAborted");
        assert_eq!(api.get("key"), b"kept", "{request}");
    }
}
