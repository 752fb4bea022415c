"""`python mirror_with_dlt.py URL DEST`, in the peers' environment: dlt's REST source, set up for speed.

The first run appends, which spares it the merge. The server's watermark is kept in a file, since dlt's own incremental
cursor would hash every row of the newest second, and fetch them all again on the next run.
"""

import os
import re
import sys
from pathlib import Path

os.environ |= {
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "DATA_WRITER__BUFFER_MAX_ITEMS": "10000",
    "DATA_WRITER__DISABLE_COMPRESSION": "true",
    "SOURCES__DATA_WRITER__FILE_MAX_ITEMS": "20000",  # many files, so that all workers have some
}

import dlt
from dlt.sources.rest_api import rest_api_source


def mirror(url, dest):
    kept = dest.with_suffix(".watermark")
    watermark = kept.read_text() if kept.exists() else "0"
    seen = []
    os.environ["NORMALIZE__WORKERS"] = str(1 if kept.exists() else os.cpu_count())

    def note_watermark(response, *args, **kwargs):
        seen.append(re.search(rb'"watermark":(\d+)', response.content[-1000:])[1].decode())
        return response

    endpoint = {
        "path": "flights",
        "params": {"updated_after": watermark, "limit": 10_000},
        "data_selector": "data",
        "paginator": {"type": "cursor", "cursor_path": "next_cursor", "cursor_param": "starting_after"},
        "response_actions": [note_watermark],
    }
    resource = {
        "name": "flights",
        "endpoint": endpoint,
        "primary_key": "id",
        "write_disposition": "merge" if kept.exists() else "append",
        # As text, time_hour is not parsed, and arrives as it does in the other copies.
        "columns": {"time_hour": {"data_type": "text"}, "deleted": {"data_type": "bool", "hard_delete": True}},
    }
    client = {"base_url": url, "auth": {"type": "bearer", "token": os.environ["GAPLESS_API_KEY"]}}
    client["headers"] = {"Accept-Encoding": "identity"}  # on loopback, to wait for gzip would only slow it
    if dest.suffix == ".duckdb":
        destination, file_format = dlt.destinations.duckdb(str(dest)), "parquet"
    else:
        destination, file_format = dlt.destinations.sqlalchemy(f"sqlite:///{dest}"), None
        os.environ["LOAD__WORKERS"] = "1"  # more would only wait for each other's lock, and time out
    pipeline = dlt.pipeline("mirror", str(dest.parent / "pipelines"), destination=destination, dataset_name="main")
    pipeline.run(rest_api_source({"client": client, "resources": [resource]}), loader_file_format=file_format)
    kept.write_text(seen[0])


if __name__ == "__main__":
    mirror(sys.argv[1], Path(sys.argv[2]))
