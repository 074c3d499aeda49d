"""Making a client for a bucket's URL, with the credentials of the environment."""

from __future__ import annotations

import os
import re
from datetime import timedelta
from typing import Any

from obstore.store import AzureStore, GCSStore, S3Store

from isoeval.plugin_api import BackendError, RunError

_URL = re.compile(r"(\w+)://([\w.-]+)((?:/(?!\.\.?(?:/|$))[^?#/]+)*)/?")
# The client's own 30 s is too short for a shard on a slow link, and for a claim that waits behind others.
_TIMEOUT = timedelta(minutes=5)
# A server that starts again has about two minutes.
_RETRIES: Any = {
    "max_retries": 30,
    "backoff": {"init_backoff": timedelta(seconds=0.1), "max_backoff": timedelta(seconds=10), "base": 2},
    "retry_timeout": timedelta(minutes=2),
}


def store_for(url: str, is_patient: bool) -> Any:
    """Return the client for the files under a URL. Unless it is patient, it soon gives up on a silent server."""
    if (parts := _URL.fullmatch(url)) is None:
        raise RunError(
            f"Give a bucket's URL as {url.partition(':')[0]}://BUCKET/FOLDER, with no key, '?', '#', '/./' or '//'. "
            "Credentials come from the environment."
        )
    kind = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[parts[1].lower()]
    retries = _RETRIES if is_patient else {**_RETRIES, "max_retries": 4}
    for name, value in os.environ.items():  # The client would panic.
        if re.fullmatch(r"(AWS|AZURE)_\w*(KEY|KEY_ID|TOKEN|REGION|ENDPOINT|ENDPOINT_URL|ENDPOINT_URL_S3)", name):
            if not (value.isascii() and value.isprintable()) or " " in value:
                raise RunError(f"{name} has a space, a line break or another stray character. Set it again.")
            if "ENDPOINT" in name and value and not value.startswith(("http://", "https://")):
                raise RunError(f"{name} is no URL. Start it with https:// or http://.")
    prefix = parts[3][1:] or None
    options = _for_s3() if kind is S3Store else {}
    client: Any = {"timeout": _TIMEOUT, "allow_http": options.get("endpoint", "").startswith("http://")}
    return kind(parts[2], prefix=prefix, retry_config=retries, client_options=client, **options)


def _for_s3() -> dict[str, Any]:
    """Return what AWS's own tools take from the environment, and obstore does not."""
    environment, options = os.environ, dict[str, Any]()
    profiles = os.path.expanduser(environment.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
    has_profile = "AWS_PROFILE" in environment or os.path.isfile(profiles)
    endpoint = next(filter(None, (environment.get(f"AWS_ENDPOINT{end}") for end in ("_URL_S3", "_URL", ""))), None)
    if has_profile and not environment.keys() & {"AWS_ACCESS_KEY_ID", "AWS_SKIP_SIGNATURE"}:
        try:
            import boto3
            from obstore.auth.boto3 import Boto3CredentialProvider
        except ModuleNotFoundError:
            raise BackendError("Reading an AWS profile needs boto3. Install it, or set AWS_ACCESS_KEY_ID.") from None
        session = boto3.Session()
        options["credential_provider"] = Boto3CredentialProvider(session)
        # A profile may name another service than AWS, which must not get these credentials in its place.
        client = session.client("s3")
        options["region"] = client.meta.region_name.replace("aws-global", "us-east-1")
        endpoint = None if ".amazonaws.com" in client.meta.endpoint_url else client.meta.endpoint_url
    return {**options, "endpoint": endpoint} if endpoint else options
