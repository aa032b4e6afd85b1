"""Tables that pyarrow writes, read back by pyarrow and polars."""

import io
import pickle

import numpy as np
import polars
import pyarrow as pa
import rocewell
from polars.testing import assert_frame_equal
from pyarrow import ipc, parquet

from .case import MIB, Case

ROWS = 10_001
TRIPS = pa.table(
    {
        "trip": range(ROWS),
        "fare": [None if row % 7 == 0 else row / 4 for row in range(ROWS)],
        "zone": [f"zöne {row % 13}" for row in range(ROWS)],
        "stops": [list(range(row % 3)) for row in range(ROWS)],
    }
)


def as_ipc(table, rows, **options):
    sink = io.BytesIO()
    with ipc.new_stream(sink, table.schema, options=ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)
    return sink.getbuffer()


class Tables(Case):
    def open(self, stored, **options):
        self.bucket.put("table", stored)
        return rocewell.arrow(self.arrow_url("table"), **options)

    def open_long(self, **options):
        """32 MiB, in batches of 512 KiB."""
        table = pa.table({"number": np.arange(4 * MIB)})
        return table, self.open(as_ipc(table, 65536), **options)

    def test_parquet_into_pyarrow_and_polars(self):
        sink = io.BytesIO()
        parquet.write_table(TRIPS, sink, row_group_size=3000)
        stream = self.open(sink.getbuffer())
        self.assertTrue(stream.transport_detail.startswith("RDMA"))
        self.assertTrue(pa.table(stream).equals(parquet.read_table(sink)))
        assert_frame_equal(polars.DataFrame(stream), polars.read_parquet(sink.getvalue()))

        shards = [rocewell.arrow(stream.url, columns=["zone", "trip"], shard=(rank, 3)) for rank in range(3)]
        tables = [pa.table(shard) for shard in shards]
        self.assertEqual(sorted(map(len, tables)), [3333, 3334, 3334])
        self.assertTrue(pa.concat_tables(tables).sort_by("trip").equals(TRIPS.select(["zone", "trip"])))

    def test_ipc_with_each_compression(self):
        for compression in None, "lz4", "zstd":
            stream = self.open(as_ipc(TRIPS, 999, compression=compression))
            self.assertTrue(pa.table(stream).equals(TRIPS))
        self.assertTrue(pa.table(pickle.loads(pickle.dumps(stream))).equals(TRIPS))

    def test_a_table_may_be_larger_than_the_memory(self):
        table, stream = self.open_long(memory=4 * MIB)
        self.assertTrue(pa.table(stream).equals(table))

    def test_a_batch_may_not(self):
        with self.assertRaisesRegex(OSError, "more `memory`"):
            pa.table(self.open_long(memory=MIB // 4)[1])

    def test_a_damaged_table_never_seems_to_end(self):
        reader = pa.RecordBatchReader.from_stream(self.open(as_ipc(TRIPS, 999)[:-5000]))
        for _ in range(2):
            self.assertRaises(OSError, reader.read_all)

    def test_opening_raises_ordinary_exceptions(self):
        self.assertRaises(FileNotFoundError, rocewell.arrow, self.arrow_url("missing"))
        url = self.open(as_ipc(TRIPS, ROWS)).url
        self.assertRaises(PermissionError, rocewell.arrow, url, access_key="writer", secret_key="wrong")
        self.assertRaisesRegex(ValueError, "tip", rocewell.arrow, url, columns=["tip"])
        self.assertRaises(ValueError, rocewell.arrow, url, shard=(2, 2))
        self.assertRaisesRegex(TypeError, r"such as \['fare'\]", rocewell.arrow, url, columns="fare")
        self.assertRaisesRegex(TypeError, "must be a list", rocewell.Disk, self.disk_url, gateways=self.ip)

    def test_ctrl_c_ends_a_read(self):
        reader = pa.RecordBatchReader.from_stream(self.open_long()[1])
        with self.stalled(), self.assert_ctrl_c_ends():
            try:
                reader.read_all()
            except OSError as error:
                # The interface carries no exception, so Python raises it in the code that runs next.
                self.assertIn("a signal interrupted", str(error))
