"""Keeps a copy of one watermark feed with dlt: `python with_dlt.py URL FEED`, with the key in GAPLESS_API_KEY."""

import os
import sys

import dlt
from dlt.sources.rest_api import rest_api_source

url, feed = sys.argv[1:]
resource = {
    "name": feed,
    "primary_key": "id",
    "write_disposition": "merge",
    "columns": {"deleted": {"data_type": "bool", "hard_delete": True}},
    "endpoint": {
        "path": feed,
        "params": {"updated_after": "{incremental.start_value}", "limit": 10_000},
        "data_selector": "data",
        "paginator": {"type": "cursor", "cursor_path": "next_cursor", "cursor_param": "starting_after"},
        # With no primary key here, dlt does not take a row that changed twice in one second for a repeat.
        "incremental": {"cursor_path": "updated_at", "initial_value": 0, "primary_key": []},
    },
}
client = {"base_url": url, "auth": {"type": "bearer", "token": os.environ["GAPLESS_API_KEY"]}}

pipeline = dlt.pipeline("shop", destination=dlt.destinations.duckdb("copy.duckdb"), dataset_name="shop")
pipeline.run(rest_api_source({"client": client, "resources": [resource]}))
