"""The built-in plugin that opens tables and folders of images."""

from __future__ import annotations

import os

from isoeval.base.errors import DataError
from isoeval.base.paths import as_path, is_url
from isoeval.data.csv_files import open_csv
from isoeval.data.images import has_images, open_image_folder
from isoeval.data.json_files import open_json, open_jsonl, open_txt
from isoeval.data.parquet_files import open_parquet, shards_of
from isoeval.data.tables import Table
from isoeval.plugin_api import hookimpl
from isoeval.plugins.registry import opened_by_plugin

TABLES = {
    ".csv": open_csv,
    ".tsv": open_csv,
    ".jsonl": open_jsonl,
    ".ndjson": open_jsonl,
    ".json": open_json,
    ".txt": open_txt,
    ".parquet": open_parquet,
}


@hookimpl(trylast=True)
def isoeval_open_data(name: str) -> Table | None:
    if is_url(name):
        return open_parquet(name) if opened_by_plugin("isoeval_open_url", url=name.partition("*")[0]) else None
    if not os.path.isfile(path := as_path(name, "The data", DataError)):
        if not path.is_dir():
            return open_parquet(name) if shards_of(name) else None
        return open_parquet(name) if shards_of(name) and not has_images(path) else open_image_folder(name)
    read = TABLES.get(os.path.splitext(path.name.lower().removesuffix(".gz"))[1])
    return None if read is None else read(name)
