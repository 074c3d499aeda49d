"""The built-in plugin that opens tables and folders of images."""

from __future__ import annotations

import os

from isoeval.base.errors import DataError
from isoeval.base.paths import as_path, is_url
from isoeval.data import table_files
from isoeval.data.images import open_image_folder
from isoeval.data.tables import Table
from isoeval.plugin_api import hookimpl

TABLES = {
    ".csv": table_files.open_csv,
    ".tsv": table_files.open_csv,
    ".jsonl": table_files.open_jsonl,
    ".parquet": table_files.open_parquet,
}


@hookimpl(trylast=True)
def isoeval_open_data(name: str) -> Table | None:
    if is_url(name) or not os.path.exists(path := as_path(name, "The data", DataError)):
        return None
    read = open_image_folder if path.is_dir() else TABLES.get(path.suffix.lower())
    return None if read is None else read(name)
