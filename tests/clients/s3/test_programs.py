"""awscli and rclone, unmodified."""

import filecmp
import os

from .case import MIB, S3Case

SIZES = {"empty": 0, "one": 1, "a dir/é +.bin": 4097, "a dir/deep/parts": 20 * MIB + 1}


class Programs(S3Case):
    def make_tree(self, sizes):
        for name, size in sizes.items():
            path = self.directory / "tree" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(os.urandom(size))

    def assert_copied(self, copy, sizes):
        same, _, _ = filecmp.cmpfiles(self.directory / "tree", self.directory / copy, sizes, shallow=False)
        self.assertEqual(same, list(sizes))

    def test_what_awscli_writes_the_others_read(self):
        self.make_tree(sizes := SIZES | {"large": 256 * MIB})
        self.run_program("aws", "s3", "sync", "tree", "s3://models/first")
        self.run_program("aws", "s3", "mv", "--recursive", "s3://models/first", "s3://models/tree")
        self.run_program("aws", "s3", "cp", "--recursive", "s3://models/tree", "by-aws")
        self.run_program("rclone", "copy", ":s3:models/tree", "by-rclone")
        self.s3.download_file("models", "tree/large", str(self.directory / "large"))
        self.assert_copied("by-aws", sizes)
        self.assert_copied("by-rclone", sizes)
        self.assert_copied(".", ["large"])
        self.run_program("aws", "s3", "rm", "--recursive", "s3://models")
        self.assertEqual(self.s3.list_objects_v2(Bucket="models")["KeyCount"], 0)

    def test_what_rclone_writes_the_others_read(self):
        self.make_tree(SIZES)
        self.run_program("rclone", "sync", "tree", ":s3:models/tree")
        self.run_program("rclone", "check", "tree", ":s3:models/tree")
        self.run_program("aws", "s3", "sync", "s3://models/tree", "by-aws")
        self.assert_copied("by-aws", SIZES)
        self.assertEqual(self.get("tree/one"), (self.directory / "tree/one").read_bytes())
        self.run_program("rclone", "delete", ":s3:models/tree")
        self.assertEqual(self.s3.list_objects_v2(Bucket="models")["KeyCount"], 0)

    def test_awscli_and_a_channel_read_what_the_other_wrote(self):
        size = 20 * MIB
        bench = [os.environ["ROCEWELL"], "bench", f"s3+rdma://{self.ip}:9000/models", f"--size={size}"]
        bench += ["--depth=1", "--once", "--verify"]
        self.run_program(*bench, "--pattern=write")
        key = f"rocewell-bench/{size}/0"
        self.run_program("aws", "s3", "mv", f"s3://models/{key}", "object")
        self.run_program("aws", "s3", "cp", "object", f"s3://models/{key}")
        self.assertIn("-", self.s3.head_object(Bucket="models", Key=key)["ETag"], "it has parts")
        self.assertIn("verified    1 ", self.run_program(*bench, "--pattern=read"))
