"""CreateBucket and DeleteBucket."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from botocore.exceptions import ClientError

from .case import S3Case


class Management(S3Case):
    def manager(self, name: str, rights: str, *options: str) -> Any:
        key = self.manage("access-key", "create", name, "--buckets", rights, *options)
        return self.client(name, key["secret"])

    def test_a_bucket_is_made_outlasts_a_crash_and_is_deleted_once_it_is_empty(self) -> None:
        s3 = self.manager("trainer", "run-*=manage")
        options = {
            "ACL": "private",
            "ObjectLockEnabledForBucket": False,
            "ObjectOwnership": "BucketOwnerEnforced",
        }
        region = {"LocationConstraint": "eu-west-1"}
        made = s3.create_bucket(Bucket="run-1", CreateBucketConfiguration=region, **options)
        self.assertEqual(made["Location"], "/run-1")
        s3.put_object(Bucket="run-1", Key="key", Body=b"kept")
        s3.create_multipart_upload(Bucket="run-1", Key="unfinished")
        self.kill()
        self.start()
        self.assertEqual([bucket["Name"] for bucket in s3.list_buckets()["Buckets"]], ["run-1"])
        self.assertEqual(self.manage("bucket", "show", "run-1")["created_by"], "trainer")
        with self.refused("BucketNotEmpty"):
            s3.delete_bucket(Bucket="run-1")
        self.assertEqual(s3.get_object(Bucket="run-1", Key="key")["Body"].read(), b"kept")
        s3.delete_object(Bucket="run-1", Key="key")
        s3.delete_bucket(Bucket="run-1")
        self.assertEqual(list((self.directory / "data").iterdir()), [])
        with self.refused("NoSuchBucket"):
            s3.delete_bucket(Bucket="run-1")

        entries = [entry for entry in self.manage("audit") if entry.get("access_key") == "trainer"]
        answers = [(entry["request"], entry["status"]) for entry in entries if entry["event"] == "answered"]
        deletion = "DeleteBucket run-1"
        self.assertEqual(answers, [("CreateBucket run-1", 200), (deletion, 409), (deletion, 204)])
        self.assertEqual([entries[1]["changes"][0]["old"], entries[-1]["changes"][0]["new"]], [None, None])

    def test_a_key_cannot_shed_its_quota_by_making_a_bucket_again(self) -> None:
        s3 = self.manager("bounded", "run-*=manage", "--bucket-quota", "1KiB")
        for _ in range(2):
            s3.create_bucket(Bucket="run-1")
            with self.assertRaisesRegex(ClientError, "QuotaExceeded"):
                s3.put_object(Bucket="run-1", Key="key", Body=bytes(1025))
            s3.delete_bucket(Bucket="run-1")

    def test_each_refusal_has_its_code_and_changes_nothing(self) -> None:
        data, s3 = self.directory / "data", self.manager("all", "*=manage", "--max-buckets", "1")
        self.manage("bucket", "create", "left")
        s3.put_object(Bucket="left", Key="key", Body=b"kept")
        self.manage("bucket", "delete", "left")
        for name in "full", "tree":
            (data / name).mkdir()
        (data / "full/mine").touch()
        (data / "file").touch()
        (data / "link").symlink_to("tree")
        self.manage("bucket", "create", "hub", "--path", "tree", "--layout", "files")
        before = sorted(data.iterdir()), self.manage("bucket", "list")
        for code, client, name, options in [
            ("BucketAlreadyOwnedByYou", s3, "models", {}),
            ("BucketAlreadyExists", self.s3, "private", {}),
            *(("BucketAlreadyExists", s3, name, {}) for name in ["left", "full", "file", "link", "tree"]),
            *(("InvalidBucketName", s3, name, {}) for name in ["ab", "Upper", "a-.b", "192.0.2.1"]),
            ("AccessDenied", self.s3, "new", {}),
            ("NotImplemented", s3, "new", {"ACL": "public-read"}),
            ("NotImplemented", s3, "new", {"ObjectLockEnabledForBucket": True}),
            (
                "InvalidLocationConstraint",
                s3,
                "new",
                {"CreateBucketConfiguration": {"LocationConstraint": "a b"}},
            ),
        ]:
            with self.subTest(name, **options), self.refused(code):
                client.create_bucket(Bucket=name, **options)
        for name in "models", "hub":
            with self.refused("AccessDenied"):
                s3.delete_bucket(Bucket=name)
        self.assertEqual((sorted(data.iterdir()), self.manage("bucket", "list")), before)

        s3.create_bucket(Bucket="first")
        with self.refused("TooManyBuckets"):
            s3.create_bucket(Bucket="second")
        s3.delete_bucket(Bucket="first")
        s3.create_bucket(Bucket="second")
        self.manage("bucket", "create", "left", "--existing")
        self.assertEqual(s3.get_object(Bucket="left", Key="key")["Body"].read(), b"kept")

    def test_a_right_by_name_does_not_pass_to_a_bucket_that_another_has_made(self) -> None:
        owner, other = self.manager("owner", "mine=manage"), self.manager("other", "mi*=manage")
        owner.create_bucket(Bucket="mine")
        guest = self.manager("guest", "mine/a/*=read")
        owner.delete_bucket(Bucket="mine")
        owner.create_bucket(Bucket="mine")
        owner.list_objects_v2(Bucket="mine")
        with self.refused("AccessDenied"):
            guest.list_objects_v2(Bucket="mine", Prefix="a/")
        other.delete_bucket(Bucket="mine")
        other.create_bucket(Bucket="mine")
        with self.refused("AccessDenied"):
            owner.list_objects_v2(Bucket="mine")

    def test_a_put_that_races_a_deletion_is_either_kept_or_refused(self) -> None:
        s3 = self.manager("racer", "race-*=manage")

        def succeeds(operation: str, **options: Any) -> bool:
            try:
                return bool(getattr(s3, operation)(**options))
            except ClientError as error:
                self.assertIn(error.response["ResponseMetadata"]["HTTPStatusCode"], [404, 409, 503], error)
                return False

        with ThreadPoolExecutor() as pool:
            for name in (f"race-{number}" for number in range(12)):
                creations = [pool.submit(succeeds, "create_bucket", Bucket=name) for _ in range(3)]
                self.assertEqual(sum(creation.result() for creation in creations), 1)
                deletion = pool.submit(succeeds, "delete_bucket", Bucket=name)
                is_stored = succeeds("put_object", Bucket=name, Key="key", Body=bytes(100_000))
                self.assertNotEqual(is_stored, deletion.result())
                self.assertEqual(is_stored, succeeds("head_object", Bucket=name, Key="key"))
