"""Presigned URLs as SDKs make them by default, and what their holders might add."""

import base64
import zlib
from urllib.parse import quote

from botocore.auth import S3SigV4QueryAuth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from .case import SECRET, S3Case


class Presigned(S3Case):
    def default_link(self, operation: str, seconds: int = 600, **parameters: object) -> str:
        client = self.client("writer", signature_version=None)
        link = client.generate_presigned_url(operation, {"Bucket": "models", **parameters}, seconds)
        self.assertIn("AWSAccessKeyId=", link)
        return link

    def hoisted_link(self, target: str) -> str:
        """A PUT as the JavaScript SDK signs it: with its headers in the query."""
        request = AWSRequest("PUT", f"{self.endpoint}/models/{target}")
        S3SigV4QueryAuth(Credentials("writer", SECRET), "s3", "us-east-1").add_auth(request)
        return request.url

    def expect(
        self, status: int, method: str, link: str, body: bytes = b"", headers: dict | None = None
    ) -> bytes:
        answer = self.request(method, link, body, headers)
        said = answer.read()
        self.assertEqual(answer.status, status, said)
        return said

    def test_version_2_serves_objects_and_parts(self) -> None:
        key = "a b+c/\u00e9"
        link = self.default_link("put_object", Key=key, ContentType="text/plain", Metadata={"note": "kept"})
        self.expect(200, "PUT", link, b"0123", {"Content-Type": "text/plain"})
        found = self.s3.head_object(Bucket="models", Key=key)
        self.assertEqual((found["ContentType"], found["Metadata"]), ("text/plain", {"note": "kept"}))
        link = self.default_link("get_object", Key=key, ResponseContentDisposition="attachment; filename=R&D")
        self.assertEqual(self.expect(206, "GET", link, headers={"Range": "bytes=1-2"}), b"12")
        upload = self.s3.create_multipart_upload(Bucket="models", Key=key)["UploadId"]
        self.expect(
            200, "PUT", self.default_link("upload_part", Key=key, UploadId=upload, PartNumber=1), b"part"
        )
        self.assertEqual(self.s3.list_parts(Bucket="models", Key=key, UploadId=upload)["Parts"][0]["Size"], 4)

    def test_nothing_widens_a_link_of_version_2(self) -> None:
        self.put("key")
        self.put("other", b"other")
        upload = self.s3.create_multipart_upload(Bucket="models", Key="key")["UploadId"]
        put, get = self.default_link("put_object", Key="key"), self.default_link("get_object", Key="key")
        part = self.default_link("upload_part", Key="key", UploadId=upload, PartNumber=1)
        folded = part.replace(f"uploadId={upload}&", "").replace(
            "partNumber=1", f"partNumber=1%26uploadId%3D{upload}"
        )
        self.assertNotIn("uploadId=", folded)
        for method, link, headers in [
            ("GET", get.replace("/key", "/other"), {}),
            ("DELETE", get, {}),
            ("GET", f"{get}&attributes", {}),
            ("GET", f"{get}&tagging&tagging", {}),
            ("GET", f"{get}&response-content-type=text/html", {}),
            ("PUT", f"{put}&x-amz-copy-source=models/other", {}),
            ("PUT", put, {"x-amz-copy-source": "models/other"}),
            ("PUT", put, {"Content-Type": "text/html"}),
            ("PUT", put, {"Content-Type": "text/html", "content-type": "text/html"}),
            ("PUT", put, {"Content-Type": b"text/html; \xff"}),
            ("PUT", folded, {}),
            ("GET", self.default_link("list_objects", Prefix="mine/").replace("prefix=mine%2F&", ""), {}),
            ("GET", self.default_link("list_objects").replace("encoding-type=url&", ""), {}),
            ("GET", self.default_link("get_object", -1, Key="key"), {}),
            ("GET", self.default_link("get_object", 8 * 24 * 3600, Key="key"), {}),
        ]:
            with self.subTest(link=link, headers=headers):
                self.expect(403, method, link, headers=headers)
        self.assertEqual(self.get("key"), b"old")

    def test_headers_in_a_signed_query_count_as_headers(self) -> None:
        of_no_body = "x-amz-checksum-crc32=AAAAAA%3D%3D&x-amz-sdk-checksum-algorithm=CRC32"
        link = self.hoisted_link(f"key?{of_no_body}&x-amz-meta-note=kept&x-id=PutObject")
        self.expect(403, "PUT", link, b"new", {"x-amz-meta-note": "changed"})
        self.expect(403, "PUT", f"{link}&x-amz-meta-added=1", b"new")
        self.expect(200, "PUT", link, b"new")
        self.assertEqual(self.s3.head_object(Bucket="models", Key="key")["Metadata"], {"note": "kept"})
        upload = self.s3.create_multipart_upload(Bucket="models", Key="key")["UploadId"]
        self.expect(
            200, "PUT", self.hoisted_link(f"key?partNumber=1&uploadId={upload}&{of_no_body}"), b"part"
        )

        checksum = quote(base64.b64encode(zlib.crc32(b"right").to_bytes(4)), safe="")
        link = self.hoisted_link(f"key?x-amz-checksum-crc32={checksum}")
        self.assertIn(b"BadDigest", self.expect(400, "PUT", link, b"wrong"))
        self.assertEqual(self.get("key"), b"new")
        self.expect(200, "PUT", link, b"right")
