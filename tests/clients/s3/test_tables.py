"""Parquet, choices of columns and rows, and Polars' files: what `rocewell arrow` gets from a decoder."""

import io
import random
import re
import struct
from pathlib import Path

import polars as pl
import pyarrow as pa
from pyarrow import ipc, parquet

from .tables import TableCase, nested, written


def as_parquet(table, **options):
    sink = io.BytesIO()
    parquet.write_table(table, sink, **options)
    return sink.getvalue()


def numbered(rows):
    numbers = pa.array(range(rows), pa.int64())
    return pa.table({"n": numbers, "a, b": numbers.cast(pa.string()), "é": numbers.cast(pa.float64())})


class Tables(TableCase):
    def read(self, *options):
        result = self.stream("table", *options)
        self.assertEqual(result.returncode, 0, result.stderr)
        found = ipc.open_stream(result.stdout).read_all()
        found.validate(full=True)
        return found

    def refusal(self, *options):
        result = self.stream("table", *options)
        self.assertEqual(result.returncode, 1, result.stderr)
        self.assertFalse(result.stdout.endswith(b"\xff\xff\xff\xff\0\0\0\0"))
        return result.stderr.decode()

    def test_parquet_in_each_codec_is_what_pyarrow_reads(self):
        table = nested(3000).append_column("words", pa.array(["a", "b", None] * 1000).dictionary_encode())
        for codec in "none", "snappy", "gzip", "brotli", "lz4", "zstd":
            with self.subTest(codec):
                stored = as_parquet(table, compression=codec, row_group_size=700)
                self.put("table", stored)
                found, expected = self.read(), parquet.read_table(io.BytesIO(stored))
                self.assertEqual(found.to_pylist(), expected.to_pylist())
                self.assertEqual(found.schema.types, expected.schema.types)
                self.assertEqual(found.schema.metadata[b"made"], b"by a test")
        self.put("table", as_parquet(table.slice(0, 0)))
        self.assertEqual((self.read().num_rows, self.read().column_names), (0, table.column_names))

    def test_a_long_table_in_several_parts_and_runs(self):
        table = numbered(1_000_000)
        stored = as_parquet(table, compression="none", use_dictionary=False)
        self.assertGreater(len(stored), 16 << 20)
        self.s3.upload_fileobj(io.BytesIO(stored), "models", "table")
        for options in [], ["--lent"]:
            self.assertTrue(self.read(*options).equals(table))

    def test_shards_have_each_row_once_and_columns_come_as_asked(self):
        table = numbered(1003)
        forms = {
            "one row group": as_parquet(table),
            "row groups": as_parquet(table, row_group_size=90),
            "stream": written(table, rows=97, compression="zstd"),
            "file": written(table, ipc.new_file, rows=3),
        }
        for name, stored in forms.items():
            with self.subTest(name):
                self.put("table", stored)
                shards = [self.read(f"--shard={rank}/4", "--column=é", "--column=a, b") for rank in range(4)]
                self.assertEqual([shard.num_rows for shard in shards], [251, 251, 251, 250])
                self.assertTrue(pa.concat_tables(shards).sort_by("é").equals(table.select(["é", "a, b"])))
                self.assertEqual(self.read("--shard=1999/2000").num_rows, 0)

    def test_what_polars_writes(self):
        frame = pl.DataFrame({"n": range(5000), "text": [str(row) * 7 for row in range(5000)]})
        frame = frame.with_columns(kind=pl.col("text").str.head(1).cast(pl.Categorical))
        writers = [frame.write_ipc, frame.write_ipc_stream, frame.write_parquet, frame.lazy().sink_ipc]
        for write in writers:
            for compression in "uncompressed", "zstd":
                with self.subTest(write.__name__, compression=compression):
                    write(sink := io.BytesIO(), compression=compression)
                    self.put("table", sink.getvalue())
                    self.assertEqual(self.read().to_pylist(), frame.to_dicts())

    def test_a_shard_of_string_views_has_only_its_own_strings(self):
        frame = pl.DataFrame({"text": [f"{row:0100}" for row in range(10_000)]})
        frame.write_ipc(sink := io.BytesIO())
        self.put("table", sink.getvalue())
        self.assertEqual(self.read("--shard=3/10").to_pylist(), frame[3000:4000].to_dicts())
        self.assertLess(len(self.stream("table", "--shard=3/10").stdout), len(sink.getvalue()) / 8)
        one = pa.array(["x" * 2000], pa.string_view()).buffers()
        views = pa.py_buffer(one[1].to_pybytes()[:16] * 10_000)
        shared = pa.table({"text": pa.Array.from_buffers(pa.string_view(), 10_000, [None, views, one[2]])})
        self.put("table", written(shared, rows=len(shared)))
        self.assertTrue(self.read("--shard=0/2").equals(shared.slice(0, 5000)))
        self.assertLess(len(self.stream("table", "--shard=0/2").stdout), 1 << 20)

    def test_timestamps_in_seconds_keep_their_zones(self):
        time = pa.timestamp("s", tz="Europe/Paris")
        table = pa.table(
            {
                "plain": pa.array([1], time),
                "naive": pa.array([1], pa.timestamp("s")),
                "nested": pa.array([{"times": [1]}], pa.struct({"times": pa.list_(time)})),
            }
        )
        self.put("table", as_parquet(table))
        found, expected = self.read(), parquet.read_table(io.BytesIO(as_parquet(table)))
        self.assertEqual(found.schema.field("plain").type.tz, "Europe/Paris")
        self.assertEqual(
            (found.schema.types, found.to_pylist()), (expected.schema.types, expected.to_pylist())
        )

    def test_a_wrong_choice_names_its_cause(self):
        self.put("table", as_parquet(numbered(5)))
        self.assertIn('no column "N"; it has ["n", "a, b", "é"]', self.refusal("--column=N"))
        self.assertIn('"n" is chosen twice', self.refusal("--column=n", "--column=n"))
        self.assertIn("no shard 4 of 4", self.refusal("--shard=4/4"))
        self.assertIn("takes at most", self.refusal(*(f"--column={n:050}" for n in range(100))))
        self.put("table", written(pa.table([[1], [2]], names=["x", "x"])))
        self.assertIn('several columns named "x"', self.refusal("--column=x"))

    def test_a_stream_without_its_end_marker_is_not_passed_off_as_whole(self):
        for lost in 8, 6, 2, 100:
            self.put("table", written(numbered(100), rows=10)[:-lost])
            self.assertIn("cannot be decoded", self.refusal("--column=n"))

    def test_damage_ends_only_its_stream(self):
        table, chance = nested(200), random.Random(1)
        stored = as_parquet(table, compression="none", write_page_checksum=True)
        self.put("table", stored[:100] + bytes([stored[100] ^ 1]) + stored[101:])
        self.assertIn("checksum", self.refusal())
        refused = 0
        for whole in [as_parquet(table, compression="none"), written(table, ipc.new_file)] * 20:
            damaged = bytearray(whole)
            for _ in range(6):
                damaged[chance.randrange(len(whole) - 6000, len(whole) - 10)] = chance.choice([0, 127, 255])
            self.put("table", bytes(damaged))
            result = self.stream("table", "--shard=0/2")
            self.assertIn(result.returncode, (0, 1), result.stderr)
            refused += result.returncode
        self.assertGreater(refused, 10)
        self.assertEqual(self.manage("status")["processes"], self.processes)

    def test_a_table_far_longer_than_the_quota_passes_but_one_huge_value_does_not(self):
        with open(self.directory / "rocewell.toml", "a") as config:
            config.write("[transfers]\nmax_staging_per_key = '48MiB'\n")
        self.manage("reload")
        self.put("long", as_parquet(pa.table({"zeros": pa.repeat(0, 20_000_000)})))
        result = self.stream("long")
        self.assertEqual(ipc.open_stream(result.stdout).read_all().num_rows, 20_000_000, result.stderr)
        stored = as_parquet(pa.table({"huge": [bytes(64 << 20)]}), compression="zstd")
        self.assertLess(len(stored), 1 << 20)
        self.put("huge", stored)
        result = self.stream("huge")
        self.assertEqual(result.returncode, 1)
        self.assertRegex(result.stderr.decode(), "decoding the table needs more memory.*max_staging_per_key")

    def test_columns_that_share_a_buffer_are_refused_before_they_are_written_out(self):
        def bytes_written():
            # This counts the children that have ended too.
            counts = Path(f"/proc/{self.processes['control']}/io").read_text()
            return int(re.search(r"wchar: (\d+)", counts)[1])

        with open(self.directory / "rocewell.toml", "a") as config:
            config.write("[transfers]\nmax_staging_per_key = '16MiB'\n")
        self.manage("reload")
        count, size = 200, 1 << 20
        table = pa.table({str(index): pa.repeat(7, size // 8) for index in range(count)})
        whole = written(table, rows=len(table))
        head = whole[: -count * size - 8].replace(struct.pack("<q", count * size), struct.pack("<q", size))
        for index in range(count):
            own = struct.pack("<4q", index * size, 0, index * size, size)
            self.assertIn(own, head)
            head = head.replace(own, struct.pack("<4q", 0, 0, 0, size))
        self.put("table", head + whole[-size - 8 :])
        self.assertEqual(self.read("--column=199").column(0), table.column(0))
        before = bytes_written()
        self.assertIn("max_staging_per_key", self.refusal("--shard=0/2"))
        self.assertLess(bytes_written() - before, 32 << 20)
        self.assertEqual([event["code"] for event in self.manage("events") if event["code"]], ["no-room"])
