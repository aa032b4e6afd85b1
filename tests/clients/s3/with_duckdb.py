"""Writes a table to a bucket, and prints a join of it. Its endpoint and keys come from the environment."""

import json
import os
import sys
from pathlib import Path

import duckdb

# conda-forge's build of the extension cannot have DuckDB's signature.
database = duckdb.connect(config={"allow_unsigned_extensions": True, "autoinstall_known_extensions": False})
(extension,) = Path(sys.prefix, "duckdb").rglob("httpfs.duckdb_extension")
database.load_extension(str(extension))
key, secret = os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
endpoint = os.environ["AWS_ENDPOINT_URL"].removeprefix("http://")
database.execute(f"""
    CREATE SECRET (TYPE s3, KEY_ID '{key}', SECRET '{secret}',
                   ENDPOINT '{endpoint}', USE_SSL false, URL_STYLE 'path');
    COPY (SELECT range AS n, range % 3 AS part, md5(range::text) AS digest FROM range(300000))
        TO 's3://models/a table' (FORMAT parquet, PARTITION_BY part)
""")
totals = database.execute("""
    SELECT name, sum(n), count_if(digest = md5(n::text))
    FROM 's3://models/a table/*/*.parquet' JOIN 's3://models/names.csv' USING (part)
    GROUP BY name ORDER BY name
""").fetchall()
print(json.dumps(totals))
