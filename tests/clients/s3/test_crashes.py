"""kill -9, a full disk, and a directory that goes missing."""

import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor

from botocore.exceptions import BotoCoreError, ClientError

from ..appliance import wait_for
from .case import MIB, S3Case


class Crashes(S3Case):
    def test_a_put_that_is_cut_off_leaves_the_old_object_and_no_garbage(self):
        self.put("key")
        self.begin("PUT", self.presigned("put_object", "key"), {"Content-Length": 2 * MIB}).send(bytes(MIB))
        wait_for("a part of the body", lambda: self.stored_bytes() > 0)
        self.kill()
        self.start()
        self.s3 = self.client("writer")
        self.assertEqual(self.get("key"), b"old")
        wait_for("the sweep", lambda: self.stored_bytes() == 0)

    def test_no_acknowledged_put_is_lost_or_torn(self):
        acknowledged = dict.fromkeys("abcd", 0)

        def body(version: int) -> bytes:
            """By turns in a file and in the index."""
            return version.to_bytes(4) * (20_000 if version % 2 else 1_000)

        def overwrite(key: str) -> None:
            for version in itertools.count(acknowledged[key] + 1):
                self.put(key, body(version))
                self.s3.copy_object(Bucket="models", Key=f"{key}-copy", CopySource=f"models/{key}")
                acknowledged[key] = version

        for _ in range(10):
            with ThreadPoolExecutor(len(acknowledged)) as pool:
                goal = max(acknowledged.values()) + 3
                writers = [pool.submit(overwrite, key) for key in acknowledged]
                try:
                    wait_for("some writes", lambda goal=goal: min(acknowledged.values()) >= goal)
                finally:
                    self.kill()
            for writer in writers:
                self.assertIsInstance(writer.exception(), BotoCoreError)
            self.start()
            self.s3 = self.client("writer")
            for key, version in acknowledged.items():
                for name in [key, f"{key}-copy"]:
                    self.assertIn(self.get(name), [body(version), body(version + 1)])
        for key, version in acknowledged.items():
            self.s3.delete_object(Bucket="models", Key=key)
            self.assertIn(self.get(f"{key}-copy"), [body(version), body(version + 1)])
        in_files = sum(len(self.get(f"{key}-copy")) == len(body(1)) for key in acknowledged)
        wait_for("the sweep", lambda: self.stored_bytes() == in_files * len(body(1)))

    def test_a_full_disk_loses_nothing_and_can_be_emptied(self):
        data = self.directory / "data"
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "none", data], check=True)
        self.addCleanup(subprocess.run, ["umount", "--lazy", data], check=True)
        self.manage("bucket", "create", "small")
        app = self.client(
            "app", self.manage("access-key", "create", "app", "--buckets", "small=read-write")["secret"]
        )
        stored = {}
        for size in [MIB, 16 << 10, 1]:
            with self.assertRaises(ClientError) as full:
                while len(stored) < 10_000:
                    app.put_object(Bucket="small", Key=(key := f"{len(stored):01000}"), Body=b"x" * size)
                    stored[key] = size
            self.assertEqual(full.exception.response["Error"]["Code"], "InsufficientStorage")
        wait_for("the cause", lambda: self.manage("bucket", "show", "small")["reason"] == "its disk is full")
        self.assertIn("delete objects", self.manage("bucket", "show", "small")["cure"])
        for key, size in stored.items():
            self.assertEqual(app.get_object(Bucket="small", Key=key)["Body"].read(), b"x" * size)
            app.delete_object(Bucket="small", Key=key)
        wait_for("no cause", lambda: self.manage("bucket", "show", "small")["reason"] is None)
        self.assertEqual(list(data.glob("small/data/*/*")), [])
        app.put_object(Bucket="small", Key="again", Body=bytes(MIB))

    def test_an_unmounted_bucket_is_offline_and_not_empty(self):
        self.put("key")
        self.kill()
        bucket, away = self.directory / "models", self.directory / "away"
        bucket.rename(away)
        bucket.mkdir()
        self.start()
        self.s3 = self.client("writer")
        wait_for(
            "the reason", lambda: "mount or restore" in str(self.manage("bucket", "show", "models")["cure"])
        )
        with self.refused("ServiceUnavailable"):
            self.get("key")
        away.rename(bucket)
        wait_for("its return", lambda: self.manage("bucket", "show", "models")["state"] == "online")
        self.assertEqual(self.get("key"), b"old")
