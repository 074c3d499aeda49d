"""A real S3 server on loopback: SeaweedFS, with made-up keys."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import boto3
import botocore.config
import botocore.exceptions

from tests.support import ROOT

BUCKET, KEY, SECRET = "runs", "MADEUPKEY4711", "made-up-secret-4711"


class Server:
    def __init__(self, folder):
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        with ExitStack() as stack:
            ports = {n: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for n in names}
        self._log = folder / "log"
        self._command = [ROOT / ".venv-s3" / "bin" / "weed", "server", f"-dir={folder}", "-s3", "-s3.port.iceberg=0"]
        self._command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-volume.max=100"]
        self._command += ["-master.volumeSizeLimitMB=1000", *(f"-{name}={port}" for name, port in ports.items())]
        url = f"http://127.0.0.1:{ports['s3.port']}"
        # With keys given, no client looks for those of a cloud.
        self.environment = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET, "AWS_ENDPOINT_URL": url}
        self.environment.update(AWS_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
        config = botocore.config.Config(retries={"total_max_attempts": 1})
        self.client = boto3.Session(KEY, SECRET, region_name="us-east-1").client("s3", endpoint_url=url, config=config)

    def start(self):
        with open(self._log, "a") as log:
            environment = {**os.environ, **self.environment}
            self._process = subprocess.Popen(self._command, env=environment, stdout=log, stderr=log)
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket=BUCKET)
                self.client.put_object(Bucket=BUCKET, Key="ready", Body=b"yes" * 1000)
                return
            time.sleep(0.2)
        self.kill()
        raise RuntimeError(self._log.read_text()[-2000:])

    def kill(self):
        self._process.kill()
        self._process.wait()

    def upload(self, folder, url):
        for path in filter(os.path.isfile, folder.rglob("*")):
            self.client.upload_file(path, BUCKET, f"{url.split('/', 3)[3]}/{path.relative_to(folder)}")

    def contents(self, url):
        prefix = f"{url.split('/', 3)[3]}/"
        keys = [own["Key"] for own in self.client.list_objects_v2(Bucket=BUCKET, Prefix=prefix).get("Contents", [])]
        return {key.removeprefix(prefix): self.client.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys}
