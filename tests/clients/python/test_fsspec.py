"""The fsspec filesystem, by itself and under pandas, pyarrow and PyTorch."""

import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import fsspec
import rocewell

from ..appliance import TIMEOUT
from .case import MIB, SECRET, Case


def save_as_rank(rank, rendezvous, url):
    import torch
    import torch.distributed.checkpoint as checkpoint

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    checkpoint.save({f"of{rank}": torch.arange(3_000_000) + rank, "step": 7}, checkpoint_id=url)
    torch.distributed.destroy_process_group()


class FileSystemCase(Case):
    def setUp(self):
        super().setUp()
        self.fs, self.root = fsspec.url_to_fs(self.url, require_rdma=True, part_size=5 * MIB)

    def store(self, *keys):
        self.bucket.put_many((key, key.encode()) for key in keys)

    def contents(self):
        return {info.key: self.bucket.get(info.key).decode() for info in self.bucket.list()}


class Failures(FileSystemCase):
    def test_a_listing_that_fails_never_gives_a_part_of_a_tree(self):
        self.store("t/1/p", "t/2/deep/p", "t/3/p")
        listing = rocewell.Bucket.list

        def fail_once_deep(bucket, prefix="", **options):
            if prefix == "t/2/deep/":
                raise ConnectionError
            return listing(bucket, prefix, **options)

        with mock.patch.object(rocewell.Bucket, "list", fail_once_deep):
            for call in self.fs.find, self.fs.du, lambda path: self.fs.glob(f"{path}/**/p"):
                self.assertRaises(ConnectionError, call, f"{self.root}/t")
        self.assertEqual(len(self.fs.find(f"{self.root}/t")), 3)
        self.assertEqual(self.fs.find(f"{self.root}/absent"), [])

    def test_a_get_that_fails_leaves_the_old_file(self):
        directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (directory / "model").write_bytes(b"old")
        (directory / "model").chmod(0o600)
        self.bucket.put("key", bytes(9 * MIB))
        replace = fsspec.Callback(hooks={"": lambda _size, done: done and self.bucket.put("key", b"new")})
        with self.assertRaises(rocewell.ObjectChangedError):
            self.fs.get_file(f"{self.root}/key", directory / "model", callback=replace)
        self.assertEqual([file.read_bytes() for file in directory.iterdir()], [b"old"])
        self.fs.get(f"{self.root}/key", str(directory / "model"))
        found = [(file.read_bytes(), file.stat().st_mode & 0o777) for file in directory.iterdir()]
        self.assertEqual(found, [(b"new", 0o600)])
        with open(directory / "own", "wb") as file:
            self.fs.get_file(f"{self.root}/key", directory / "own", outfile=file)
        self.assertEqual((directory / "own").read_bytes(), b"new")


class Files(FileSystemCase):
    def test_what_is_written_reads_back_in_any_pieces(self):
        data = os.urandom(11 * MIB)
        with self.fs.open(f"{self.url}/key", "wb") as file:
            for piece in data[:3], memoryview(data)[3 : 6 * MIB], bytearray(data[6 * MIB :]):
                file.write(piece)
            file.flush()
            self.assertEqual((file.tell(), self.bucket.exists("key")), (len(data), False))
        self.assertRaises(ValueError, file.write, b"late")
        for scheme in "s3+rdma", "s3+http":
            with fsspec.open(f"{scheme}://{self.root}/key") as file:
                for start in 0, 5, len(data) - 2 * MIB, len(data) - 1, len(data), len(data) + 9:
                    for length in 0, 10, 3 * MIB:
                        expected, buffer = data[start : start + length], bytearray(length)
                        file.seek(start)
                        self.assertTrue(file.read(length) == expected)
                        file.seek(start)
                        self.assertTrue(buffer[: file.readinto(buffer)] == expected)
                        self.assertEqual(file.tell(), start + len(expected))
                file.seek(1)
                self.assertTrue(file.read() == data[1:])
        for start, end in (None, 0), (None, 4), (-4, None), (3, -11 * MIB + 9), (9, 2), (12 * MIB, None):
            self.assertEqual(self.fs.cat_file(f"{self.url}/key", start, end), data[start:end])

    def test_an_open_file_never_mixes_two_objects(self):
        self.bucket.put("key", bytes(4 * MIB))
        with self.fs.open(f"{self.url}/key") as file:
            file.read(1)
            self.bucket.put("key", b"\1" * 4 * MIB)
            self.assertRaises(rocewell.ObjectChangedError, file.read)
            self.assertRaises(rocewell.ObjectChangedError, file.readinto, bytearray(2 * MIB))

    def test_a_block_that_fails_leaves_the_old_object(self):
        self.store("key")
        url = f"{self.url}/key"
        for opened in (
            self.fs.open(url, "wb"),
            self.fs.open(url, "w"),
            self.fs.open(url, "wb", compression="gzip"),
            fsspec.open(url, "wb"),
            fsspec.open(url, "wt", compression="gzip"),
        ):
            with self.assertRaises(KeyboardInterrupt), opened as file:
                file.write("half" if hasattr(file, "encoding") else b"half")
                raise KeyboardInterrupt
            self.assertEqual(self.contents(), {"key": "key"})
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt:
            with fsspec.open(url, "wt") as file:
                file.write("saved in a handler")
        self.assertEqual(self.contents(), {"key": "saved in a handler"})

    def test_a_file_that_is_never_closed_leaves_the_old_object(self):
        self.store("key")
        url = f"{self.url}/key"
        for mode, half in ("wb", b"half"), ("w", "half"):
            for compression in None, "gzip":
                for opener in self.fs.open, lambda *it, **options: fsspec.open(*it, **options).open():
                    with self.assertWarnsRegex(RuntimeWarning, "models/key was not stored"):
                        opener(url, mode, compression=compression).write(half)
                        gc.collect()
                    self.assertEqual(self.contents(), {"key": "key"})
            for opening in (
                f"fsspec.filesystem('s3+rdma').open({url!r}, {mode!r})",
                f"fsspec.open({url!r}, {mode!r}).open()",
            ):
                program = f"import fsspec; f = {opening}; f.write({half!r}); raise KeyboardInterrupt"
                ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=TIMEOUT)
                self.assertIn(b"models/key was not stored", ended.stderr)
                self.assertEqual(self.contents(), {"key": "key"})

    def test_closing_stores_text_and_compressed_files(self):
        for compression in None, "infer", "gzip", "bz2", "xz", "zip":
            file = self.fs.open(f"{self.url}/key.gz", "w", compression=compression, encoding="latin-1")
            file.write(f"é {compression}")
            file.close()
            with self.fs.open(f"{self.url}/key.gz", "r", compression=compression, encoding="latin-1") as back:
                self.assertEqual(back.read(), f"é {compression}")

    def test_without_autocommit_nothing_shows_before_the_commit(self):
        kept, dropped = (self.fs._open(f"{self.root}/{key}", "wb", autocommit=False) for key in "ab")
        for file in kept, dropped:
            with file:
                file.write(b"x" * 6 * MIB)
        self.assertEqual(self.bucket.list(), [])
        kept.commit()
        dropped.discard()
        self.assertEqual([it[:2] for it in self.bucket.list()], [("a", 6 * MIB)])
        with self.assertRaises(ZeroDivisionError), self.fs.transaction:
            self.fs.pipe(f"{self.root}/a", b"undone")
            raise ZeroDivisionError
        with self.fs.transaction:
            self.fs.pipe(f"{self.root}/b", b"done")
            self.assertFalse(self.bucket.exists("b"))
        self.assertEqual([it[:2] for it in self.bucket.list()], [("a", 6 * MIB), ("b", 4)])

    def test_errors_are_not_taken_for_absence(self):
        self.assertRaises(FileNotFoundError, self.fs.open, f"{self.url}/absent")
        self.assertRaises(FileNotFoundError, self.fs.ls, f"{self.url}/absent")
        self.assertRaises(FileNotFoundError, self.fs.rm, f"{self.url}/absent")
        self.assertRaises(NotImplementedError, self.fs.open, f"{self.url}/key", "ab")
        stranger = fsspec.filesystem("s3+rdma", access_key="writer", secret_key="wrong")
        for question in stranger.exists, stranger.isfile, stranger.isdir:
            self.assertRaises(PermissionError, question, f"{self.url}/key")
        reader = fsspec.filesystem("s3+rdma", access_key="reader", secret_key=SECRET)
        self.assertRaises(PermissionError, reader.pipe, f"{self.url}/key", b"new")

    def test_threads_share_a_channel_and_a_pickle_works(self):
        self.store("key")
        with ThreadPoolExecutor(8) as pool:
            read = lambda _: fsspec.filesystem("s3+rdma").cat(f"{self.url}/key")  # noqa: E731
            self.assertEqual([read(0), *pool.map(read, range(32))], [b"key"] * 33)
        self.assertEqual(len(self.manage("connections")), 2)
        self.assertEqual(pickle.loads(pickle.dumps(self.fs)).cat(f"{self.url}/key"), b"key")


class Directories(FileSystemCase):
    def test_prefixes_are_directories(self):
        self.store("a/1.pt", "a/b/2.pt", "a/marked/", "ab")
        fs, root = self.fs, self.root
        listed = [(it["name"].removeprefix(root), it["type"], it["size"]) for it in fs.ls(f"{self.url}/a/")]
        self.assertEqual(
            listed, [("/a/1.pt", "file", 6), ("/a/b", "directory", 0), ("/a/marked", "directory", 0)]
        )
        self.assertEqual((fs.ls(f"{root}/a/marked"), fs.ls(f"{root}/ab", detail=False)), ([], [f"{root}/ab"]))
        self.assertEqual(fs.glob(f"{self.url}/**/*.pt"), [f"{root}/a/1.pt", f"{root}/a/b/2.pt"])
        self.assertEqual(
            [fs.isdir(root), fs.isfile(f"{root}/a"), fs.exists(f"{root}/a/1")], [True, False, False]
        )
        self.assertRaises(IsADirectoryError, fs.rm, f"{root}/a")
        self.assertRaises(OSError, fs.rmdir, f"{root}/a")
        directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        fs.get(f"{root}/a", f"{directory}/a", recursive=True)
        fs.put(f"{directory}/a/b", f"{root}/c", recursive=True)
        fs.rm(f"{root}/a", recursive=True)
        self.assertEqual(self.contents(), {"ab": "ab", "c/2.pt": "a/b/2.pt"})

    def test_a_move_loses_nothing(self):
        self.store("d/1", "d/e/1")
        fs, root = self.fs, self.root
        fs.mv(f"{self.url}/d/1", f"{root}/d/1")
        fs.mv(f"{root}/d/1", f"{root}/d/")
        self.assertRaisesRegex(OSError, "overwrite", fs.mv, f"{root}/d/", f"{root}/d/e/", recursive=True)
        self.assertRaises(IsADirectoryError, fs.mv, f"{root}/d", f"{root}/f")
        self.assertRaises(FileNotFoundError, fs.mv, f"{root}/absent", f"{root}/d/1")
        self.assertEqual(self.contents(), {"d/1": "d/1", "d/e/1": "d/e/1"})
        fs.mv(f"{root}/d", f"{root}/d/inner", recursive=True)
        fs.rename(f"{root}/d/inner/1", f"{self.ip}:9000/other/moved")
        self.assertEqual(self.contents(), {"d/inner/e/1": "d/e/1"})
        self.assertEqual(fs.cat(f"{self.ip}:9000/other/moved"), b"d/1")

    def test_a_name_that_exists_is_not_a_pattern(self):
        self.store("g/a1", "g/a[1]", "g/d1/x", "g/d[1]/x")
        fs, root = self.fs, self.root
        self.assertEqual(fs.cat(f"{root}/g/a[1]"), b"g/a[1]")
        directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        fs.get(f"{root}/g/a[1]", f"{directory}/got")
        fs.get(f"{root}/g/d[1]", str(directory), recursive=True)
        self.assertEqual([(directory / it).read_text() for it in ("got", "d[1]/x")], ["g/a[1]", "g/d[1]/x"])
        fs.copy(f"{root}/g/a[1]", f"{root}/h/b[1]")
        fs.copy(f"{root}/g/a[1]", f"{root}/h")
        fs.copy(f"{root}/g/d[1]", f"{root}/h", recursive=True)
        fs.mv(f"{root}/h/b[1]", f"{root}/moved")
        fs.rm(f"{root}/g/a[1]")
        fs.rm(f"{root}/g/d[1]", recursive=True)
        copies = {"h/a[1]": "g/a[1]", "h/d[1]/x": "g/d[1]/x", "moved": "g/a[1]"}
        self.assertEqual(self.contents(), {"g/a1": "g/a1", "g/d1/x": "g/d1/x", **copies})
        fs.rm(f"{root}/g/?[1]", recursive=True)
        self.assertEqual(self.contents(), copies)

    def test_a_tree_has_every_key_with_its_prefix(self):
        names = "", "/", "//b", "/a", "/a/c", "/e/", "/f//"
        self.store("y-not", *(f"y{name}" for name in names))
        self.fs.mv(f"{self.url}/y", f"{self.url}/y2", recursive=True)
        self.assertEqual(self.contents(), {"y-not": "y-not", **{f"y2{name}": f"y{name}" for name in names}})
        self.fs.rm(f"{self.url}/y2", recursive=True)
        self.assertEqual(self.contents(), {"y-not": "y-not"})

    def test_maxdepth_bounds_a_removal(self):
        self.store("d/1", "d/e/2", "d/e/f/3")
        self.fs.rm(f"{self.root}/d/*", recursive=True, maxdepth=1)
        self.assertEqual(list(self.contents()), ["d/e/2", "d/e/f/3"])
        self.fs.rm(f"{self.root}/d", recursive=True, maxdepth=2)
        self.assertEqual(list(self.contents()), ["d/e/f/3"])

    def test_a_copy_overwrites_none_of_its_sources(self):
        self.store("z/f", "z/s/f")
        with self.assertRaisesRegex(OSError, "overwrite"):
            self.fs.copy(f"{self.root}/z/", f"{self.root}/z/s", recursive=True)
        self.assertEqual(self.contents(), {"z/f": "z/f", "z/s/f": "z/s/f"})


class Libraries(FileSystemCase):
    def test_pandas(self):
        import pandas

        frame = pandas.DataFrame({"trip": range(200_000), "city": ["a", "é"] * 100_000})
        frame.to_parquet(f"{self.url}/trips.parquet")
        frame.to_csv(f"{self.url}/trips.csv.gz", index=False, storage_options={"require_rdma": True})
        self.assertTrue(pandas.read_parquet(f"{self.url}/trips.parquet").equals(frame))
        self.assertTrue(pandas.read_csv(f"{self.url}/trips.csv.gz").equals(frame))

    def test_polars(self):
        import polars

        frame = polars.DataFrame({"trip": range(1000)})
        with fsspec.open(f"{self.url}/trips.parquet", "wb") as file:
            frame.write_parquet(file)
        with fsspec.open(f"{self.url}/trips.parquet") as file:
            self.assertTrue(polars.read_parquet(file).equals(frame))

    def test_pyarrow(self):
        import pyarrow.dataset
        import pyarrow.parquet

        table = pyarrow.table({"trip": range(90_000), "day": [1, 2, 3] * 30_000})
        pyarrow.parquet.write_to_dataset(table, f"{self.root}/trips", ["day"], filesystem=self.fs)
        self.assertEqual(len(self.bucket.list("trips/day=")), 3)
        dataset = pyarrow.dataset.dataset(f"{self.root}/trips", filesystem=self.fs, partitioning="hive")
        self.assertEqual(dataset.to_table().sort_by("trip").to_pydict(), table.to_pydict())

    def test_pytorch_checkpoints(self):
        import torch
        import torch.distributed.checkpoint as checkpoint

        url, context = f"{self.url}/step-7", multiprocessing.get_context("spawn")
        rendezvous = f"{self.enterContext(tempfile.TemporaryDirectory())}/rendezvous"
        other = context.Process(target=save_as_rank, args=(1, rendezvous, url), daemon=True)
        other.start()
        self.addCleanup(other.kill)
        self.enterContext(warnings.catch_warnings(action="ignore"))
        save_as_rank(0, rendezvous, url)
        other.join()
        names = [info.key.removeprefix("step-7/") for info in self.bucket.list()]
        self.assertEqual(names, [".metadata", "__0_0.distcp", "__1_0.distcp"])
        state = {"of0": torch.zeros(3_000_000, dtype=torch.int64), "step": 0}
        state["of1"] = state["of0"].clone()
        checkpoint.load(state, checkpoint_id=url)
        self.assertEqual(state["step"], 7)
        self.assertTrue(all(state[f"of{rank}"].equal(torch.arange(3_000_000) + rank) for rank in (0, 1)))

        with fsspec.open(f"{self.url}/whole.pt", "wb") as file:
            torch.save(state, file)
        with fsspec.open(f"{self.url}/whole.pt") as file:
            self.assertTrue(torch.load(file)["of1"].equal(state["of1"]))
