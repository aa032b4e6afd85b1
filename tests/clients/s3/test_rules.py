"""Tags, attributes, CORS and lifecycle rules, by boto3."""

import base64
import hashlib
import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

from .case import MIB, S3Case

ATTRIBUTES = ["ETag", "Checksum", "ObjectParts", "StorageClass", "ObjectSize"]
KEY = {"Bucket": "models", "Key": "key"}


class Rules(S3Case):
    def setUp(self) -> None:
        super().setUp()
        secret = self.manage("access-key", "create", "owner", "--buckets", "models=manage")["secret"]
        self.owner = self.client("owner", secret)

    def tags(self, key: str = "key") -> dict[str, str]:
        return {
            it["Key"]: it["Value"] for it in self.s3.get_object_tagging(Bucket="models", Key=key)["TagSet"]
        }

    def test_tags_come_with_each_way_to_write_and_change_nothing_else(self) -> None:
        etag = self.put("key", Tagging="team=a+b&%C3%A9=")["ETag"]
        self.assertEqual((self.tags(), self.s3.get_object(**KEY)["TagCount"]), ({"team": "a b", "é": ""}, 2))
        self.s3.copy_object(Bucket="models", Key="copy", CopySource=KEY)
        self.s3.copy_object(
            Bucket="models", Key="other", CopySource=KEY, Tagging="n=1", TaggingDirective="REPLACE"
        )
        self.assertEqual((self.tags("copy"), self.tags("other")), (self.tags(), {"n": "1"}))

        self.s3.put_object_tagging(**KEY, Tagging={"TagSet": [{"Key": "k", "Value": "v"}]})
        with self.refused("InvalidTag"):
            self.s3.put_object_tagging(**KEY, Tagging={"TagSet": [{"Key": "k", "Value": "v" * 257}]})
        with self.refused("InvalidTag"):
            self.put("key", b"new", Tagging="k=1&k=2")
        with self.refused("AccessDenied"):
            self.client("reader").delete_object_tagging(**KEY)
        with self.refused("NoSuchKey"):
            self.s3.delete_object_tagging(Bucket="models", Key="absent")
        self.assertEqual((self.tags(), self.get("key", IfMatch=etag)), ({"k": "v"}, b"old"))
        self.s3.delete_object_tagging(**KEY)
        self.assertEqual((self.tags(), len(self.tags("copy"))), ({}, 2))

    def test_attributes_let_a_client_check_each_part(self) -> None:
        etag = self.put("key")["ETag"]
        plain = self.s3.get_object_attributes(**KEY, ObjectAttributes=ATTRIBUTES)
        self.assertEqual(
            (f'"{plain["ETag"]}"', plain["ObjectSize"], "ObjectParts" in plain), (etag, 3, False)
        )

        sha256 = {"ChecksumAlgorithm": "SHA256"}
        upload = KEY | {
            "UploadId": self.s3.create_multipart_upload(**KEY, **sha256, Tagging="k=v")["UploadId"]
        }
        bodies, parts = [bytes(5 * MIB), b"last"], []
        for number, body in enumerate(bodies, 1):
            part = self.s3.upload_part(**upload, **sha256, PartNumber=number, Body=body)
            parts.append({"PartNumber": number} | {name: part[name] for name in ("ETag", "ChecksumSHA256")})
        self.s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": parts})
        self.assertEqual(self.tags(), {"k": "v"})
        digests = [hashlib.sha256(body).digest() for body in bodies]
        whole = base64.b64encode(hashlib.sha256(b"".join(digests)).digest()).decode()
        for after, (body, digest) in enumerate(zip(bodies, digests, strict=True)):
            found = self.s3.get_object_attributes(
                **KEY, ObjectAttributes=["Checksum", "ObjectParts"], MaxParts=1, PartNumberMarker=after
            )
            self.assertEqual(found["Checksum"], {"ChecksumSHA256": whole, "ChecksumType": "COMPOSITE"})
            part = {
                "PartNumber": after + 1,
                "Size": len(body),
                "ChecksumSHA256": base64.b64encode(digest).decode(),
            }
            listed = found["ObjectParts"]
            self.assertEqual((listed["Parts"], listed["IsTruncated"]), ([part], after == 0))
            self.assertNotIn("ETag", found)

    def cors(self, method: str, url: str, origin: str, **asked: str) -> tuple[int, dict[str, str]]:
        headers = {"Origin": origin} | {f"Access-Control-Request-{name}": it for name, it in asked.items()}
        answer = self.request(method, url, headers=headers)
        found = ((name.lower().partition("access-control-")[2], it) for name, it in answer.getheaders())
        return answer.status, {name: value for name, value in found if name}

    def test_cors_rules_answer_browsers_and_give_no_rights(self) -> None:
        url, app = self.presigned("get_object", "key"), "https://app.example.com"
        self.assertEqual(self.cors("OPTIONS", url, app, Method="GET"), (403, {}))
        rules = [
            {
                "AllowedOrigins": ["https://*.example.com"],
                "AllowedMethods": ["PUT"],
                "AllowedHeaders": ["Content-*"],
                "ExposeHeaders": ["ETag"],
                "MaxAgeSeconds": 60,
            },
            {"AllowedOrigins": ["*"], "AllowedMethods": ["GET", "HEAD"]},
        ]
        with self.refused("AccessDenied"):
            self.s3.put_bucket_cors(Bucket="models", CORSConfiguration={"CORSRules": rules})
        self.owner.put_bucket_cors(Bucket="models", CORSConfiguration={"CORSRules": rules})
        for bad in {"AllowedMethods": ["get"]}, {"AllowedOrigins": ["*.*"]}, {"ExposeHeaders": ["*"]}:
            with self.refused("InvalidRequest"):
                self.owner.put_bucket_cors(Bucket="models", CORSConfiguration={"CORSRules": [rules[0] | bad]})
        self.assertEqual(self.s3.get_bucket_cors(Bucket="models")["CORSRules"], rules)

        allowed = {"allow-origin": app, "allow-credentials": "true", "allow-methods": "PUT", "max-age": "60"}
        allowed |= {"allow-headers": "content-type, content-md5", "expose-headers": "ETag"}
        asked = {"Method": "PUT", "Headers": "Content-Type,content-md5"}
        self.assertEqual(self.cors("OPTIONS", url, app, **asked), (200, allowed))
        self.assertEqual(self.cors("OPTIONS", url, f"{app}.invalid", **asked), (403, {}))
        self.assertEqual(self.cors("OPTIONS", url, app, Method="PUT", Headers="range"), (403, {}))
        self.assertEqual(self.cors("OPTIONS", url, app), (400, {}))
        for_all = {"allow-origin": "*", "allow-methods": "GET, HEAD"}
        self.assertEqual(self.cors("GET", url, app), (404, for_all))
        self.put("key")
        self.assertEqual(self.cors("GET", url, app), (200, for_all))
        self.assertEqual(self.cors("GET", url.partition("?")[0], app), (403, for_all))
        self.owner.delete_bucket_cors(Bucket="models")
        self.assertEqual(self.cors("GET", url, app), (200, {}))
        with self.refused("NoSuchCORSConfiguration"):
            self.s3.get_bucket_cors(Bucket="models")

    def test_lifecycle_rules_outlast_a_crash_and_delete_what_is_due(self) -> None:
        past = {"Status": "Enabled", "Expiration": {"Date": datetime(2020, 1, 1, tzinfo=UTC)}}
        rules = [
            past | {"ID": "by tag", "Filter": {"And": {"Prefix": "a", "Tags": [{"Key": "k", "Value": "v"}]}}},
            past | {"ID": "odd prefix", "Filter": {"Prefix": " <&é>"}},
            past | {"ID": "off", "Filter": {}, "Status": "Disabled"},
            {"ID": 'in "3" days', "Status": "Enabled", "Prefix": "key", "Expiration": {"Days": 3}},
        ]
        for key, tags in ("a-due", "k=v"), ("a-kept", "k=w"), ("b-kept", "k=v"), (" <&é>", ""), ("<&é>", ""):
            self.put(key, Tagging=tags)
        settings = {"Bucket": "models", "LifecycleConfiguration": {"Rules": rules}}
        with self.refused("AccessDenied"):
            self.s3.put_bucket_lifecycle_configuration(**settings)
        self.owner.put_bucket_lifecycle_configuration(**settings)
        moving = past | {"Filter": {}, "Transitions": [{"Days": 1, "StorageClass": "GLACIER"}]}
        with self.refused("NotImplemented"):
            self.owner.put_bucket_lifecycle_configuration(
                Bucket="models", LifecycleConfiguration={"Rules": [moving]}
            )
        self.kill()
        self.start()
        self.assertEqual(self.s3.get_bucket_lifecycle_configuration(Bucket="models")["Rules"], rules)
        deadline = time.monotonic() + 120
        while len(left := self.s3.list_objects_v2(Bucket="models")["Contents"]) > 3:
            self.assertLess(time.monotonic(), deadline, left)
            time.sleep(0.05)
        self.assertEqual([it["Key"] for it in left], ["<&é>", "a-kept", "b-kept"])

        stored, head = self.put("key"), self.s3.head_object(**KEY)
        day = head["LastModified"].astimezone(UTC).replace(hour=0, minute=0, second=0) + timedelta(days=4)
        wanted = f'expiry-date="{format_datetime(day, usegmt=True)}", rule-id="in%20%223%22%20days"'
        self.assertEqual([stored["Expiration"], head["Expiration"]], [wanted] * 2)
        self.owner.delete_bucket_lifecycle(Bucket="models")
        self.assertNotIn("Expiration", self.s3.head_object(**KEY))
        with self.refused("NoSuchLifecycleConfiguration"):
            self.s3.get_bucket_lifecycle_configuration(Bucket="models")
