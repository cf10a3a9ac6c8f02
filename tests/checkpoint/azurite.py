"""Azure's Blob Storage on loopback: Microsoft's emulator, Azurite."""

import base64
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager

from benchmarks.s3 import BUCKET

MISSING = "`azurite-blob` is not on the PATH. npm has it as azurite."

_ACCOUNT, _KEY = "dummy", base64.b64encode(b"dummy").decode()


def is_installed():
    return shutil.which("azurite-blob") is not None


def client_environment(endpoint):
    """Makes obstore and adlfs talk to this endpoint, and to nothing else."""
    return {
        "AZURE_STORAGE_ENDPOINT": f"{endpoint}/{_ACCOUNT}",
        "AZURE_STORAGE_ACCOUNT_NAME": _ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": _KEY,
        "AZURE_STORAGE_CONNECTION_STRING": _connection_string(endpoint),
    }


def _connection_string(endpoint):
    return f"AccountName={_ACCOUNT};AccountKey={_KEY};BlobEndpoint={endpoint}/{_ACCOUNT}"


@contextmanager
def serve():
    """Gives the endpoint of a server that has one empty container, and checks signatures."""
    from azure.storage.blob import BlobServiceClient

    command = [
        *("azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", "0"),
        *("--silent", "--disableTelemetry", "--skipApiVersionCheck"),
    ]
    env = os.environ | {"AZURITE_ACCOUNTS": f"{_ACCOUNT}:{_KEY}"}
    with (
        tempfile.TemporaryDirectory(prefix="spaces-azure-") as folder,
        subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            listening = next(line for line in server.stdout if "listens on" in line)
            endpoint = re.search(r"http://\S+", listening)[0]
            with BlobServiceClient.from_connection_string(_connection_string(endpoint)) as client:
                client.create_container(BUCKET)
            yield endpoint
        finally:
            server.kill()
