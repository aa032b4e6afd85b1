"""A Hugging Face cache, served as it lies, to clients that we did not write."""

import hashlib
import os
import subprocess

import pyarrow as pa
from boto3.s3.transfer import TransferConfig
from pyarrow import ipc

from .case import MIB, S3Case

SNAPSHOT = "models--org--name/snapshots/0123"
FILES = {"config.json": b"{}", "empty": b"", "a dir/é +.bin": b"x", "model.safetensors": os.urandom(20 * MIB)}


class Files(S3Case):
    def setUp(self) -> None:
        super().setUp()
        self.tree = self.directory / "data/hub"
        (blobs := self.tree / "models--org--name/blobs").mkdir(parents=True)
        for name, content in FILES.items():
            (blob := blobs / hashlib.sha256(content).hexdigest()).write_bytes(content)
            (link := self.tree / SNAPSHOT / name).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(blob, link.parent))
        os.mkfifo(self.tree / SNAPSHOT / "fifo")
        (self.tree / SNAPSHOT / "out").symlink_to(self.directory / "secret")
        self.manage("bucket", "create", "hub", "--layout", "files")
        secret = self.manage("access-key", "create", "app", "--buckets", "hub=manage,models=read-write")[
            "secret"
        ]
        self.s3 = self.client("app", secret)
        self.keys = {"AWS_ACCESS_KEY_ID": "app", "AWS_SECRET_ACCESS_KEY": secret}
        self.keys |= {"RCLONE_S3_ACCESS_KEY_ID": "app", "RCLONE_S3_SECRET_ACCESS_KEY": secret}

    def test_clients_download_a_snapshot_and_take_no_etag_for_an_md5(self) -> None:
        self.run_program("aws", "s3", "sync", f"s3://hub/{SNAPSHOT}", "by-aws", **self.keys)
        self.run_program("rclone", "copy", f":s3:hub/{SNAPSHOT}", "by-rclone", **self.keys)
        self.run_program("rclone", "check", f":s3:hub/{SNAPSHOT}", "by-aws", **self.keys)
        self.run_program("aws", "s3", "sync", f"s3://hub/{SNAPSHOT}", "s3://models", **self.keys)
        self.run_program("rclone", "copy", ":s3:models", "by-copy", **self.keys)
        for copy in (self.directory / name for name in ("by-aws", "by-rclone", "by-copy")):
            found = {str(it.relative_to(copy)): it.read_bytes() for it in copy.rglob("*") if it.is_file()}
            self.assertTrue(found == FILES, f"{copy} has {list(found)}")
        for name, kind in (
            ("config.json", "application/json"),
            ("model.safetensors", "application/octet-stream"),
        ):
            self.assertEqual(self.s3.head_object(Bucket="hub", Key=f"{SNAPSHOT}/{name}")["ContentType"], kind)
        with self.refused("AccessDenied"):
            self.s3.delete_object(Bucket="hub", Key=f"{SNAPSHOT}/empty")
        with self.refused("NoSuchKey"):
            self.s3.get_object(Bucket="hub", Key=f"{SNAPSHOT}/out")

    def test_a_download_in_ranges_fails_if_the_file_changes_between_them(self) -> None:
        def change(**_: object) -> None:
            with (self.tree / SNAPSHOT / "model.safetensors").open("r+b") as file:
                file.write(b"new")

        self.s3.meta.events.register("before-call.s3.GetObject", change)
        with self.assertRaisesRegex(Exception, "did not match expected ETag"):
            self.s3.download_file(
                "hub",
                f"{SNAPSHOT}/model.safetensors",
                str(self.directory / "model"),
                Config=TransferConfig(use_threads=False, preferred_transfer_client="classic"),
            )

    def test_an_arrow_stream_ends_well_only_if_its_file_stayed_the_same(self) -> None:
        table, path = pa.table({"zeros": pa.repeat(0, 6 * MIB)}), self.tree / "table.arrows"
        with ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=1 << 16)
        command = [os.environ["ROCEWELL"], "arrow", f"arrow://{self.ip}:4430/hub/table.arrows"]
        whole = subprocess.run(command, env=self.keys, capture_output=True, timeout=600, check=True)
        self.assertTrue(whole.stdout == path.read_bytes())
        with subprocess.Popen(
            command, env=self.keys, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as stream:
            self.assertTrue(stream.stdout and stream.stdout.read(1))
            with path.open("r+b") as file:
                file.seek(-100, os.SEEK_END)
                file.write(b"new")
            self.assertIn(b"it changed", stream.communicate(timeout=600)[1])
        self.assertEqual(stream.returncode, 1)
