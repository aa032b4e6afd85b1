"""Tables that pyarrow writes, streamed by `rocewell arrow`, and read back by pyarrow."""

import io

import pyarrow as pa
from pyarrow import feather, ipc

from .tables import TableCase, nested, written


class Arrow(TableCase):
    def assert_comes_back(self, table, stored):
        self.s3.upload_fileobj(io.BytesIO(stored), "models", "a table/é")
        for options in [], ["--lent"]:
            result = self.stream("a table/é", *options)
            self.assertEqual(result.returncode, 0, result.stderr)
            found = ipc.open_stream(result.stdout).read_all()
            found.validate(full=True)
            self.assertTrue(found.equals(table, check_metadata=True))
            if not stored.startswith(b"ARROW1"):
                self.assertTrue(result.stdout == stored, "a stream comes back byte for byte")

    def test_nested_tables_as_streams_and_files_compressed_or_not(self):
        table = nested(30_000)
        for new in ipc.new_stream, ipc.new_file:
            for compression in None, "lz4", "zstd":
                with self.subTest(new=new.__name__, compression=compression):
                    self.assert_comes_back(table, written(table, new, compression=compression))
        feather.write_feather(table, sink := io.BytesIO())
        self.assert_comes_back(table, sink.getvalue())

    def test_dictionaries_that_are_replaced_or_added_to(self):
        chunks = [["a", "b", "a"], ["a", "b", "c", None], ["x"]]
        table = pa.table(
            {"words": pa.chunked_array([pa.array(chunk).dictionary_encode() for chunk in chunks])}
        )
        self.assert_comes_back(table, written(table))
        self.assert_comes_back(table, written(table, emit_dictionary_deltas=True))
        self.assert_comes_back(
            table.unify_dictionaries(), written(table, ipc.new_file, unify_dictionaries=True)
        )

    def test_empty_tables(self):
        schema = nested(9).schema
        for table in pa.table({}), pa.Table.from_batches([], schema), nested(9).slice(0, 0):
            for new in ipc.new_stream, ipc.new_file:
                self.assert_comes_back(table, written(table, new))

    def test_a_wide_table_and_a_batch_that_spans_an_uploads_parts(self):
        wide = pa.table({f"column {index}": [index, None] for index in range(3000)})
        self.assert_comes_back(wide, written(wide))
        long = pa.table({"numbers": pa.array(range(5_000_000), pa.int64())})
        self.assert_comes_back(long, written(long, rows=4_500_000))

    def test_a_table_that_is_cut_short_fails_without_an_end_marker(self):
        self.put("cut", written(nested(30_000))[:-1000])
        result = self.stream("cut")
        self.assertEqual((result.returncode, result.stderr), (1, b"the object's Arrow data is cut short\n"))
        self.assertFalse(result.stdout.endswith(b"\xff\xff\xff\xff\0\0\0\0"))
