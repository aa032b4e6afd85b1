"""A key whose rights are for prefixes, on every path that names a key."""

import io
import os
import subprocess
from typing import Any

import pyarrow as pa
from pyarrow import feather, fs

from .case import S3Case

OWN, SHARED = "teams/A/", "shared/year=2026/"
HIDDEN = ["aaa", "shared/year=2025/x", "teams/A", "teams/AB/x", "teams/a/x", "zzz/x"]
VISIBLE = [f"{SHARED}x", f"{OWN}in/x", f"{OWN}x"]


class Prefixes(S3Case):
    def setUp(self) -> None:
        super().setUp()
        rights = f"models/{OWN}*=read-write,models/{SHARED}*=read,models/zzz/none/*=read"
        self.secret = self.manage("access-key", "create", "team", "--buckets", rights)["secret"]
        self.team = self.client("team", self.secret)
        for key in HIDDEN + VISIBLE:
            self.put(key)

    def listed(self, operation: str, part: str, length: int, **options: str) -> list[str]:
        paging = {"PageSize": length}
        pages = self.team.get_paginator(operation).paginate(
            Bucket="models", PaginationConfig=paging, **options
        )
        found = [entry for page in pages for entry in page.get(part, []) + page.get("CommonPrefixes", [])]
        return [entry.get("Key") or entry["Prefix"] for entry in found]

    def test_a_listing_reveals_no_other_key(self) -> None:
        for key in HIDDEN + VISIBLE:
            self.s3.create_multipart_upload(Bucket="models", Key=key)
        for operation, part in [
            ("list_objects", "Contents"),
            ("list_objects_v2", "Contents"),
            ("list_object_versions", "Versions"),
            ("list_multipart_uploads", "Uploads"),
        ]:
            for length in 1, 1000:
                with self.subTest(operation=operation, length=length):
                    way = operation, part, length
                    self.assertEqual(self.listed(*way), VISIBLE)
                    self.assertEqual(self.listed(*way, Delimiter="/"), ["shared/", "teams/"])
                    self.assertEqual(self.listed(*way, Prefix="teams/", Delimiter="/"), [OWN])
                    self.assertEqual(self.listed(*way, Prefix="zzz/"), [])
                    with self.refused("AccessDenied"):
                        self.listed(*way, Prefix="teams/a/")

    def test_no_operation_reaches_another_key(self) -> None:
        team, other, mine = self.team, {"Key": "teams/a/x"}, {"Key": f"{OWN}new"}
        theirs = other | {"UploadId": self.s3.create_multipart_upload(Bucket="models", **other)["UploadId"]}
        own = mine | {"UploadId": team.create_multipart_upload(Bucket="models", **mine)["UploadId"]}
        rule = {"Status": "Enabled", "Filter": {"Prefix": OWN}, "Expiration": {"Days": 1}}
        cors = {"CORSRules": [{"AllowedMethods": ["GET"], "AllowedOrigins": ["*"]}]}
        attempts: list[tuple[str, dict[str, Any]]] = [
            ("get_object", other),
            ("get_object", {"Key": "absent"}),
            ("get_object_tagging", other),
            ("get_object_attributes", other | {"ObjectAttributes": ["ETag"]}),
            ("put_object", other),
            ("put_object", {"Key": f"{SHARED}x"}),
            ("put_object_tagging", other | {"Tagging": {"TagSet": []}}),
            ("delete_object_tagging", other),
            ("delete_object", other),
            ("copy_object", mine | {"CopySource": "models/teams/a/x"}),
            ("copy_object", other | {"CopySource": f"models/{OWN}x"}),
            ("create_multipart_upload", other),
            ("upload_part", theirs | {"PartNumber": 1}),
            ("upload_part_copy", own | {"PartNumber": 1, "CopySource": "models/teams/a/x"}),
            ("list_parts", theirs),
            ("complete_multipart_upload", theirs),
            ("abort_multipart_upload", theirs),
            ("put_bucket_lifecycle_configuration", {"LifecycleConfiguration": {"Rules": [rule]}}),
            ("get_bucket_lifecycle_configuration", {}),
            ("delete_bucket_lifecycle", {}),
            ("put_bucket_cors", {"CORSConfiguration": cors}),
            ("get_bucket_cors", {}),
            ("delete_bucket_cors", {}),
            ("delete_bucket", {}),
        ]
        for operation, options in attempts:
            with self.subTest(operation), self.refused("AccessDenied"):
                getattr(team, operation)(Bucket="models", **options)
        with self.refused("NoSuchKey"):
            team.get_object(Bucket="models", Key="teams/A")
        with self.refused("NoSuchUpload"):
            team.upload_part(Bucket="models", PartNumber=1, **(theirs | mine))

        team.copy_object(Bucket="models", CopySource=f"models/{SHARED}x", **mine)
        asked = [{"Key": key} for key in [f"{OWN}x", f"{SHARED}x", "aaa", "absent"]]
        answer = team.delete_objects(Bucket="models", Delete={"Objects": asked})
        self.assertEqual(answer["Deleted"], asked[:1])
        denied = [(each["Key"], "AccessDenied") for each in asked[1:]]
        self.assertEqual([(error["Key"], error["Code"]) for error in answer["Errors"]], denied)
        left = [entry["Key"] for entry in self.s3.list_objects_v2(Bucket="models")["Contents"]]
        self.assertEqual(left, sorted([*HIDDEN, *VISIBLE[:2], mine["Key"]]))

    def test_arrow_streams_keep_to_it_and_pyarrow_takes_it_for_a_directory(self) -> None:
        feather.write_feather(pa.table({"a": [1]}), sink := io.BytesIO())
        environment = {"AWS_ACCESS_KEY_ID": "team", "AWS_SECRET_ACCESS_KEY": self.secret}
        for key, complaint in [(f"{OWN}table", b""), ("teams/a/table", b"other prefixes")]:
            self.put(key, sink.getvalue())
            command = [os.environ["ROCEWELL"], "arrow", f"arrow://{self.ip}:4430/models/{key}"]
            result = subprocess.run(command, env=environment, capture_output=True, timeout=600)
            self.assertEqual(result.returncode != 0, bool(complaint), result.stderr)
            self.assertIn(complaint, result.stderr)
        keys = {"access_key": "team", "secret_key": self.secret}
        files = fs.S3FileSystem(endpoint_override=self.endpoint, region="us-east-1", **keys)
        self.assertEqual(files.get_file_info("models/teams/A").type, fs.FileType.Directory)
