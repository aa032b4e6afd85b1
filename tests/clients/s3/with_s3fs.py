"""A program that uses a bucket as a filesystem. Its endpoint and keys come from the environment."""

import os

import s3fs

files, root = s3fs.S3FileSystem(), "run-s3fs"
# Past s3fs's 50 MiB, from which it uploads in parts.
large = os.urandom((51 << 20) + 1)
files.mkdir(root)
files.pipe(f"{root}/a dir/é +", b"small")
files.touch(f"{root}/a dir/empty")
with files.open(f"{root}/step-100.pt", "wb") as file:
    file.write(large)
with files.open(f"{root}/step-100.pt", "ab") as file:
    file.write(b"appended")
files.mv(f"{root}/step-100.pt", f"{root}/kept/step-100.pt")
with files.open(f"{root}/kept/step-100.pt") as file:
    file.seek(-12, os.SEEK_END)
    assert file.read() == large[-4:] + b"appended"
files.put_tags(f"{root}/a dir/empty", {"kind": "mark"})
assert files.get_tags(f"{root}/a dir/empty") == {"kind": "mark"}
assert files.ls(root) == [f"{root}/a dir", f"{root}/kept"]
assert files.cat(files.glob(f"{root}/*/é*")[0]) == b"small"
assert not files.exists(f"{root}/step-100.pt")
files.copy(f"{root}/kept/step-100.pt", "models/step-100.pt")
files.get(root, "copy", recursive=True)
files.rm(root, recursive=True)
