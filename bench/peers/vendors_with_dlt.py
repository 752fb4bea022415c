"""`python vendors_with_dlt.py WAY DEST`, in the peers' environment: dlt on Gitea or CouchDB, into a DuckDB file.

It takes the variables of the descriptions in examples/feeds. The ways:

    gitea          what changed since the newest `updated_at`, less a lag for late commits, merged by id
    gitea-reload   every issue in every run, which is its only way to notice a deletion there
    couchdb        `_changes` from the last `last_seq`, with hard deletes. A first run appends, to spare the merge.
"""

import os
import sys
from pathlib import Path

os.environ |= {
    "RUNTIME__DLTHUB_TELEMETRY": "false",
    "DATA_WRITER__BUFFER_MAX_ITEMS": "10000",
    "DATA_WRITER__DISABLE_COMPRESSION": "true",
    "SOURCES__DATA_WRITER__FILE_MAX_ITEMS": "20000",  # many files, so that all workers have some
}

import dlt
from dlt.sources.helpers import requests
from dlt.sources.rest_api import rest_api_source


def gitea(*, reload):
    params = {"state": "all", "limit": 50}
    if not reload:
        start = "2000-01-01T00:00:00Z"
        params["since"] = {"type": "incremental", "cursor_path": "updated_at", "initial_value": start, "lag": 5}
    endpoint = {
        "path": f"repos/{os.environ['GITEA_REPO']}/issues",
        "params": params,
        "paginator": {"type": "page_number", "base_page": 1, "total_path": None},
    }
    resource = {"name": "issues", "endpoint": endpoint, "primary_key": "id", "max_table_nesting": 0}
    resource["write_disposition"] = "replace" if reload else "merge"
    client = {"base_url": f"{os.environ['GITEA_URL']}/api/v1/"}
    client["headers"] = {"Authorization": f"token {os.environ['GITEA_TOKEN']}"}
    return rest_api_source({"client": client, "resources": [resource]})


def couchdb(*, is_first):
    # As text, time_hour is not parsed, and arrives as it does in the other copy.
    columns = {"_deleted": {"data_type": "bool", "hard_delete": True}, "time_hour": {"data_type": "text"}}

    @dlt.resource(primary_key="_id", write_disposition="append" if is_first else "merge", columns=columns)
    def documents():
        state = dlt.current.resource_state()
        url = f"{os.environ['COUCHDB_URL']}/{os.environ['COUCHDB_DATABASE']}/_changes"
        headers = {"Authorization": f"Basic {os.environ['COUCHDB_LOGIN']}"}
        while True:
            params = {"include_docs": "true", "limit": 5000, "seq_interval": 5000, "since": state.get("since", 0)}
            body = requests.get(url, params=params, headers=headers).json()
            yield [entry["doc"] for entry in body["results"] if not (is_first and entry.get("deleted"))]
            state["since"] = body["last_seq"]
            if not body["pending"]:
                return

    return documents


if __name__ == "__main__":
    way, dest = sys.argv[1], Path(sys.argv[2])
    os.environ["NORMALIZE__WORKERS"] = str(1 if dest.exists() else os.cpu_count())
    source = couchdb(is_first=not dest.exists()) if way == "couchdb" else gitea(reload=way == "gitea-reload")
    destination = dlt.destinations.duckdb(str(dest))
    pipeline = dlt.pipeline("vendor", str(dest.parent / "pipelines"), destination=destination, dataset_name="main")
    pipeline.run(source, loader_file_format="parquet")
