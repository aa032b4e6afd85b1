"""Tables to store, and `rocewell arrow` to stream them."""

import io
import os
import subprocess
from decimal import Decimal

import pyarrow as pa
from pyarrow import ipc

from .case import SECRET, S3Case


def nested(rows):
    return pa.table(
        {
            "lists": [None if row % 5 == 0 else [[row], [], None] for row in range(rows)],
            "structs": [{"name": "é" * (row % 9), "tags": [str(row)]} for row in range(rows)],
            "maps": pa.array([[("key", row)] for row in range(rows)], pa.map_(pa.string(), pa.int32())),
            "views": pa.array([str(row) * 9 for row in range(rows)], pa.string_view()),
            "money": [Decimal(row) / 4 for row in range(rows)],
            "nothing": pa.nulls(rows),
        },
        metadata={"made": "by a test"},
    )


def written(table, new=ipc.new_stream, rows=7000, **options):
    sink = io.BytesIO()
    with new(sink, table.schema, options=ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=rows)
    return sink.getvalue()


class TableCase(S3Case):
    def stream(self, key, *options):
        command = [os.environ["ROCEWELL"], "arrow", f"arrow://{self.ip}:4430/models/{key}", *options]
        environment = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": SECRET}
        return subprocess.run(command, env=environment, capture_output=True, timeout=600)
