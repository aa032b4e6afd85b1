"""What boto3 can do with objects."""

import base64
import hashlib
import io
import os
import zlib
from datetime import UTC, datetime

from ..appliance import wait_for
from .case import MIB, S3Case


class Objects(S3Case):
    def test_each_size_comes_back_with_its_etag_and_checksum(self):
        for size in [0, 1, 4096, MIB // 4, MIB // 4 + 1, 9 * MIB]:
            body = os.urandom(size)
            self.assertEqual(self.put("key", body)["ETag"], f'"{hashlib.md5(body).hexdigest()}"')
            self.assertEqual(self.get("key"), body)
            head = self.s3.head_object(Bucket="models", Key="key", ChecksumMode="ENABLED")
            self.assertEqual(head["ContentLength"], size)
            self.assertEqual(base64.b64decode(head["ChecksumCRC32"]), zlib.crc32(body).to_bytes(4))

    def test_any_key_is_only_a_name(self):
        keys = ["a", "a/b", "a/", "a//b", "..", "../../outside", "é/日本 +%2F&?#", "k" * 1024, "bucket.json"]
        before = set(self.directory.iterdir())
        for key in keys:
            self.put(key, key.encode())
        self.assertEqual([self.get(key).decode() for key in keys], keys)
        listed = self.s3.list_objects_v2(Bucket="models")["Contents"]
        self.assertEqual([each["Key"] for each in listed], sorted(keys, key=str.encode))
        self.assertEqual(set(self.directory.iterdir()), before)
        with self.refused("KeyTooLongError"):
            self.put("k" * 1025)

    def test_listings_page_through_keys_and_prefixes(self):
        for key in ["d/1", "d/2/x", "d/2/y", "d/3", "d/4/x", "d/5", "e"]:
            self.put(key)
        for operation in ["list_objects", "list_objects_v2"]:
            for size in [1, 2, 1000]:
                paginator = self.s3.get_paginator(operation)
                pages = paginator.paginate(
                    Bucket="models", Prefix="d/", Delimiter="/", PaginationConfig={"PageSize": size}
                )
                found = pages.build_full_result()
                self.assertEqual([each["Key"] for each in found["Contents"]], ["d/1", "d/3", "d/5"])
                self.assertEqual([each["Prefix"] for each in found["CommonPrefixes"]], ["d/2/", "d/4/"])

    def test_ranges_and_conditions(self):
        etag = self.put("key", b"0123456789")["ETag"]
        for wanted, found in [("2-4", b"234"), ("7-", b"789"), ("-2", b"89"), ("8-99", b"89")]:
            self.assertEqual(self.get("key", Range=f"bytes={wanted}"), found)
        self.assertEqual(self.get("key", IfMatch=etag), b"0123456789")
        for code, options in [
            ("InvalidRange", {"Range": "bytes=10-"}),
            ("PreconditionFailed", {"IfMatch": '"other"'}),
            ("PreconditionFailed", {"IfUnmodifiedSince": datetime(2000, 1, 1, tzinfo=UTC)}),
            ("304", {"IfNoneMatch": etag}),
        ]:
            with self.refused(code):
                self.get("key", **options)
        for condition in [{"IfNoneMatch": "*"}, {"IfMatch": '"other"'}]:
            with self.refused("PreconditionFailed"):
                self.put("key", **condition)
        self.put("key", b"new", IfMatch=etag)
        self.assertEqual(self.get("key"), b"new")

    def test_a_copy_keeps_or_replaces_the_metadata(self):
        self.put("key", Metadata={"epoch": "7"}, ContentType="text/plain")
        self.s3.copy_object(Bucket="models", Key="kept", CopySource="models/key")
        replace = {"MetadataDirective": "REPLACE", "Metadata": {"a": "b"}}
        self.s3.copy_object(Bucket="models", Key="replaced", CopySource="models/key", **replace)
        kept, replaced = (self.s3.head_object(Bucket="models", Key=key) for key in ["kept", "replaced"])
        self.assertEqual((kept["Metadata"], kept["ContentType"]), ({"epoch": "7"}, "text/plain"))
        self.assertEqual((replaced["Metadata"], self.get("replaced")), ({"a": "b"}, b"old"))

    def test_deleting_frees_the_space_and_a_download_outlasts_it(self):
        body = os.urandom(32 * MIB)
        self.s3.upload_fileobj(io.BytesIO(body), "models", "large")
        self.put("a")
        self.put(" b ")
        download = self.s3.get_object(Bucket="models", Key="large")["Body"]
        self.s3.delete_object(Bucket="models", Key="large")
        batch = {"Objects": [{"Key": key} for key in ["a", " b ", "absent"]]}
        self.assertEqual(len(self.s3.delete_objects(Bucket="models", Delete=batch)["Deleted"]), 3)
        with self.refused("NoSuchKey"):
            self.get("a")
        self.assertEqual(download.read(), body)
        wait_for("the space", lambda: self.stored_bytes() == 0)

    def test_multipart_uploads(self):
        bodies = [os.urandom(5 * MIB), b"end"]
        upload = {"Bucket": "models", "Key": "key"}
        upload["UploadId"] = self.s3.create_multipart_upload(**upload)["UploadId"]
        parts = [
            {
                "PartNumber": number,
                "ETag": self.s3.upload_part(**upload, PartNumber=number, Body=body)["ETag"],
            }
            for number, body in enumerate([*bodies, b"unused"], 1)
        ]
        self.assertEqual([part["Size"] for part in self.s3.list_parts(**upload)["Parts"]], [5 * MIB, 3, 6])
        for code, listed in [
            ("EntityTooSmall", parts),
            ("InvalidPartOrder", parts[::-1]),
            ("InvalidPart", [parts[0] | {"ETag": parts[1]["ETag"]}]),
        ]:
            with self.refused(code):
                self.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": listed})
        etag = self.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts[:2]})["ETag"]
        repeated = self.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts[:2]})
        self.assertEqual(repeated["ETag"], etag)
        with self.refused("NoSuchUpload"):
            self.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts[:1]})
        digests = b"".join(hashlib.md5(body).digest() for body in bodies)
        self.assertEqual(etag, f'"{hashlib.md5(digests).hexdigest()}-2"')
        self.assertEqual(self.get("key"), b"".join(bodies))
        self.assertEqual(self.get("key", Range=f"bytes={5 * MIB - 1}-{5 * MIB}"), bodies[0][-1:] + b"e")

        upload["UploadId"] = self.s3.create_multipart_upload(Bucket="models", Key="key")["UploadId"]
        self.s3.upload_part_copy(**upload, PartNumber=1, CopySource="models/key")
        self.assertEqual(len(self.s3.list_multipart_uploads(Bucket="models")["Uploads"]), 1)
        self.s3.abort_multipart_upload(**upload)
        with self.refused("NoSuchUpload"):
            self.s3.list_parts(**upload)
        wait_for("the space", lambda: self.stored_bytes() == 5 * MIB + 3)

    def test_a_body_that_is_not_as_stated_leaves_the_old_object(self):
        self.put("key")
        for length, field in [(16, "ContentMD5"), (4, "ChecksumCRC32"), (32, "ChecksumSHA256")]:
            with self.refused("BadDigest"):
                self.put("key", b"new", **{field: base64.b64encode(bytes(length)).decode()})
        connection = self.begin("PUT", self.presigned("put_object", "key"), {"Content-Length": 2 * MIB})
        connection.send(bytes(MIB))
        wait_for("a part of the body", lambda: self.stored_bytes() > 0)
        connection.close()
        wait_for("the space", lambda: self.stored_bytes() == 0)
        self.assertEqual(self.get("key"), b"old")

    def test_a_checksum_may_follow_the_body(self):
        def as_trailer(params, **_):
            params["context"]["checksum"]["request_algorithm"]["in"] = "trailer"

        # boto3 does this by itself only over HTTPS.
        self.s3.meta.events.register("before-call.s3.PutObject", as_trailer)
        body = os.urandom(3 * MIB)
        self.assertEqual(
            base64.b64decode(self.put("key", body)["ChecksumCRC32"]), zlib.crc32(body).to_bytes(4)
        )
        self.assertEqual(self.get("key"), body)

    def test_what_is_not_implemented_says_so(self):
        for options in [
            {"ServerSideEncryption": "AES256"},
            {"ACL": "public-read"},
            {"StorageClass": "GLACIER"},
        ]:
            with self.refused("NotImplemented"):
                self.put("key", **options)
        with self.refused("NotImplemented"):
            self.s3.put_bucket_versioning(Bucket="models", VersioningConfiguration={"Status": "Enabled"})
        with self.refused("NotImplemented"):
            self.get("key", VersionId="7")
        self.assertEqual(self.s3.list_objects_v2(Bucket="models")["KeyCount"], 0)

    def test_a_request_about_an_unknown_subresource_leaves_the_object(self):
        def add_subresource(params, **_):
            params["url"] += "?annotation"

        self.put("key")
        for operation in ["PutObject", "DeleteObject"]:
            self.s3.meta.events.register(f"before-call.s3.{operation}", add_subresource)
        with self.refused("NotImplemented"):
            self.put("key", b"<Annotation/>")
        with self.refused("NotImplemented"):
            self.s3.delete_object(Bucket="models", Key="key")
        self.assertEqual(self.get("key"), b"old")

    def test_a_damaged_list_of_keys_deletes_nothing(self):
        def damage(request, **_):
            request.data = request.data.replace(b"kez", b"key")

        self.put("key")
        self.s3.meta.events.register("before-sign.s3.DeleteObjects", damage)
        with self.refused("BadDigest"):
            self.s3.delete_objects(Bucket="models", Delete={"Objects": [{"Key": "kez"}]})
        self.assertEqual(self.get("key"), b"old")

    def test_a_malformed_encoded_word_is_refused(self):
        with self.refused("InvalidArgument"):
            self.put("key", Metadata={"note": "=?="})

    def test_a_foreign_malformed_or_unsigned_token_stores_nothing(self):
        self.put("key")
        cuobject = "0102030405060708:01020304:01020304:0102:010203:1:0102030405060708090a0b0c0d0e0f10"
        for token, expected in [(cuobject, (501, "501")), ("00", (400, None)), ("rc:1:1:1:1", (403, None))]:
            answer = self.request(
                "PUT", self.presigned("put_object", "key"), headers={"x-amz-rdma-token": token}
            )
            self.assertEqual((answer.status, answer.getheader("x-amz-rdma-reply")), expected)
        self.assertEqual(self.get("key"), b"old")
