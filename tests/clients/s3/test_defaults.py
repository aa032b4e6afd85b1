"""More clients, told nothing but the endpoint and the keys."""

import filecmp
import json
import os
import sys
from pathlib import Path

from .case import HTTPS_PORT, MIB, S3Case

HERE = Path(__file__).parent


class Defaults(S3Case):
    def setUp(self) -> None:
        super().setUp()
        key = self.manage("access-key", "create", "maker", "--buckets", "run-*=manage,models=read-write")
        self.maker = {"AWS_ACCESS_KEY_ID": "maker", "AWS_SECRET_ACCESS_KEY": key["secret"]}

    def buckets(self) -> list[str]:
        return sorted(bucket["name"] for bucket in self.manage("bucket", "list"))

    def test_the_javascript_sdk(self) -> None:
        script = str(HERE / "javascript/check.cjs")
        keys = self.run_program("node", script, NODE_PATH=os.environ["NODE_PATH"], **self.maker)
        self.assertEqual(json.loads(keys), ["a dir/é +", "copy", "link", "parts", "stream"])
        self.assertEqual(self.buckets(), ["models", "private"])

    def test_s3fs(self) -> None:
        self.run_program(os.environ["S3FS_PYTHON"], str(HERE / "with_s3fs.py"), **self.maker)
        copy = (self.directory / "copy/kept/step-100.pt").read_bytes()
        self.assertTrue(len(copy) == 51 * MIB + 9 and copy == self.get("step-100.pt"))
        self.assertEqual(self.buckets(), ["models", "private"])

    def test_duckdb(self) -> None:
        self.put("names.csv", b"part,name\n1,one\n2,two\n")
        totals = json.loads(self.run_program(os.environ["DUCKDB_PYTHON"], str(HERE / "with_duckdb.py")))
        sums = [sum(range(part, 300000, 3)) for part in (1, 2)]
        self.assertEqual(totals, [["one", sums[0], 100000], ["two", sums[1], 100000]])

    def test_restic(self) -> None:
        def restic(*words: str) -> str:
            repository = f"s3:{self.endpoint}/run-restic"
            return self.run_program("restic", "--repo", repository, *words, RESTIC_PASSWORD="p", **self.maker)

        tree = self.directory / "tree"
        tree.mkdir()
        restic("init")
        for size in 20 * MIB, 3 * MIB:
            (tree / "file").write_bytes(os.urandom(size))
            restic("backup", "tree")
        restic("forget", "--keep-last=1", "--prune")
        restic("check", "--read-data")
        restic("restore", "latest", "--target", "copy")
        self.assertTrue(filecmp.cmp(tree / "file", self.directory / "copy/tree/file", shallow=False))
        self.assertLess(self.manage("bucket", "show", "run-restic")["bytes"], 4 * MIB)


class Crt(S3Case):
    # It insists on that.
    port = HTTPS_PORT

    def test_an_object_that_is_empty_or_shorter_than_its_first_range(self) -> None:
        for content in b"", b"1":
            (self.directory / "file").write_bytes(content)
            command = [sys.executable, str(HERE / "transfer.py"), "crt", str(8 * MIB), "file", "copy"]
            self.run_program(*command, SSL_CERT_FILE=str(self.ca), BOTO_DISABLE_CRT="false")
            self.assertEqual([self.get("crt"), (self.directory / "copy").read_bytes()], [content] * 2)
