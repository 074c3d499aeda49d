"""The entry point of the plugin for object storage. It does not import the client."""

from __future__ import annotations

from isoeval.plugin_api import BackendError, Files, hookimpl


@hookimpl(trylast=True)
def isoeval_open_url(url: str) -> Files | None:
    if not url.lower().startswith(("s3://", "gs://", "az://")):
        return None
    try:
        from isoeval_buckets.files import BucketFiles
    except ModuleNotFoundError as error:
        raise BackendError(f'A bucket needs {error.name}. Install it with: pip install "isoeval[buckets]"') from None
    return BucketFiles(url)
