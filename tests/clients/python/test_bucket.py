"""A bucket's calls, and their exceptions."""

import hashlib
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import rocewell
from pyarrow.fs import S3FileSystem

from .case import MIB, SECRET, Case


class Objects(Case):
    def test_bytes_come_back_by_either_transport(self):
        for scheme, transport in ("s3+rdma", "rdma"), ("s3+http", "http"):
            with rocewell.Bucket(self.url.replace("s3+rdma", scheme)) as bucket:
                for size in 0, 1, 65535, 65536, 65537, 3 * MIB + 1:
                    data = os.urandom(size)
                    stored = bucket.put("a key/é", data)
                    self.assertEqual(stored[:3], ("a key/é", size, hashlib.md5(data).hexdigest()))
                    self.assertEqual(bucket.get("a key/é"), data)
                self.assertEqual(bucket.transport, transport)

    def test_another_client_sees_the_same_objects(self):
        theirs = S3FileSystem(
            access_key="writer",
            secret_key=SECRET,
            region="us-east-1",
            endpoint_override=f"http://{self.ip}:9000",
        )
        data = os.urandom(MIB)
        self.bucket.put("ours", data)
        self.assertEqual(theirs.open_input_stream("models/ours").read(), data)
        with theirs.open_output_stream("models/theirs") as stream:
            stream.write(data[::-1])
        self.assertEqual(self.bucket.get("theirs"), data[::-1])

    def test_ranges(self):
        data = os.urandom(200_000)
        self.bucket.put("key", data)
        for offset, length in (0, 0), (5, 10), (5, None), (199_990, 100), (200_000, None), (7, 1 << 60):
            self.assertEqual(self.bucket.get("key", offset, length), data[offset:][:length])
        buffer = bytearray(b"." * 20)
        self.assertEqual(self.bucket.get_into("key", buffer, offset=199_990), 10)
        self.assertEqual(buffer, data[-10:] + b"." * 10)
        self.assertRaises(ValueError, self.bucket.get, "key", 200_001)
        self.assertRaises(OverflowError, self.bucket.get, "key", -1)

    def test_an_etag_ties_a_get_to_one_version(self):
        etag = self.bucket.put("key", b"old").etag
        self.assertEqual(self.bucket.get("key", etag=etag), b"old")
        self.bucket.put("key", b"new")
        self.assertRaises(rocewell.ObjectChangedError, self.bucket.get, "key", etag=etag)
        self.assertRaises(rocewell.ObjectChangedError, self.bucket.get_into, "key", bytearray(3), etag=etag)

    def test_a_get_never_mixes_two_versions(self):
        versions, stop = [b"a" * 100_000, b"b" * 150_000], threading.Event()
        self.bucket.put("key", versions[0])

        def replace():
            while not stop.is_set():
                for version in versions:
                    self.bucket.put("key", version)

        with ThreadPoolExecutor() as pool:
            replacing = pool.submit(replace)
            try:
                for _ in range(60):
                    self.assertTrue(self.bucket.get("key") in versions)
            finally:
                stop.set()
            replacing.result()

    def test_listing_copying_and_deleting(self):
        self.bucket.put_many((key, key.encode()) for key in ["a/1", "a/22", "a/b/3", "c"])

        def listed(*arguments, **options):
            return [(it.key, it.size, it.is_prefix) for it in self.bucket.list(*arguments, **options)]

        self.assertEqual(listed("a/b"), [("a/b/3", 5, False)])
        self.assertEqual(
            listed("a/", delimiter="/"), [("a/1", 3, False), ("a/22", 4, False), ("a/b/", 0, True)]
        )
        self.assertEqual(listed(start_after="a/1", limit=2), [("a/22", 4, False), ("a/b/3", 5, False)])
        self.assertLess(abs(self.bucket.stat("c").modified - datetime.now(UTC)), timedelta(minutes=10))

        self.assertEqual(self.bucket.copy("a/22", "d").size, 4)
        with rocewell.Bucket(self.url.replace("models", "other")) as other:
            other.copy("d", "e", source_bucket="models")
            self.assertEqual(other.get("e"), b"a/22")
        self.assertTrue(self.bucket.exists("d"))
        self.bucket.delete("d")
        self.assertFalse(self.bucket.exists("d"))

    def test_a_writer_shows_all_or_nothing(self):
        data = os.urandom(11 * MIB)
        with rocewell.Bucket(self.url, part_size=5 * MIB) as bucket:
            with bucket.writer("key") as writer:
                for piece in data[:10], data[10:]:
                    self.assertEqual(writer.write(piece), len(piece))
                self.assertFalse(bucket.exists("key"))
            self.assertRaises(ValueError, writer.write, b"late")
            with self.assertRaises(ZeroDivisionError), bucket.writer("key") as writer:
                writer.write(b"half")
                raise ZeroDivisionError
            self.assertTrue(bucket.stat("key").etag.endswith("-3"))
            self.assertTrue(bucket.get("key") == data)

    def test_errors_are_ordinary_exceptions(self):
        self.assertRaises(FileNotFoundError, self.bucket.get, "missing")
        self.assertRaises(FileNotFoundError, self.bucket.stat, "missing")
        self.assertRaises(PermissionError, rocewell.Bucket, self.url, access_key="writer", secret_key="wrong")
        with rocewell.Bucket(self.url, access_key="reader", secret_key=SECRET) as bucket:
            self.assertRaises(PermissionError, bucket.put, "key", b"")
        self.assertRaisesRegex(ValueError, "closed", bucket.get, "key")
        self.assertRaises(ConnectionError, rocewell.Bucket, self.url.replace("9000", "9001"))
        self.assertRaisesRegex(ValueError, "s3\\+rdma://HOST", rocewell.Bucket, "s3://models")
        for name, value in (
            ("timeout", -1),
            ("timeout", float("nan")),
            ("provider", "ucx"),
            ("source", "here"),
        ):
            self.assertRaisesRegex(ValueError, name, rocewell.Bucket, self.url, **{name: value})
        with self.stalled():
            self.assertRaises(TimeoutError, rocewell.Bucket, self.url, timeout=0.2)
        del os.environ["AWS_ACCESS_KEY_ID"]
        self.assertRaisesRegex(ValueError, "AWS_ACCESS_KEY_ID", rocewell.Bucket, self.url)
