"""Opens a bucket with the settings and credentials of the environment."""

from __future__ import annotations

import os
from collections.abc import Hashable
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any

from obstore.store import from_url

from spaces.storage import aws, requests
from spaces_core.errors import SettingError

# The kinds of Google credential files that obstore cannot read, and names in its error.
_FEDERATED = ("external_account", "impersonated_service_account")


class BucketClient:
    """obstore's clients for one bucket, which all paths in the bucket share."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self.scheme, self.bucket = scheme, bucket
        self._options = aws.store_options() if scheme == "s3" else {}
        self.store = self._open(requests.RETRIES)
        # The kinds of conditional put that the store is known to support.
        self.known_conditions: set[str] = set()

    @cached_property
    def store_without_retries(self) -> Any:
        return self._open(retries=0)

    def _open(self, retries: int) -> Any:
        options: dict[str, Any] = {
            # Plain HTTP is used only if the user's endpoint URL asks for it.
            "client_options": {
                "allow_http": True,
                "read_timeout": timedelta(seconds=requests.SILENT_SECONDS),
                "timeout": timedelta(hours=1),
            },
            "retry_config": {
                "max_retries": retries,
                "retry_timeout": timedelta(seconds=requests.RETRY_SECONDS),
                "backoff": {
                    "init_backoff": timedelta(seconds=requests.FIRST_PAUSE),
                    "max_backoff": timedelta(seconds=requests.LONGEST_PAUSE),
                    "base": requests.PAUSE_GROWTH,
                },
            },
        }
        return from_url(f"{self.scheme}://{self.bucket}", **options, **self._options)


def connect(scheme: str, bucket: str) -> BucketClient:
    """A bucket's client. It is reused until the process forks or its environment changes."""
    try:
        return _connect(scheme, bucket, unless_changed=(os.getpid(), frozenset(os.environ.items())))
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        if scheme == "gs" and any(kind in cause for kind in _FEDERATED):
            raise SettingError(
                f"Cannot open gs://{bucket}: obstore cannot read federated or impersonated "
                "credentials. Point GOOGLE_APPLICATION_CREDENTIALS at a service account's key, or "
                "unset it to use the instance's service account."
            ) from error
        raise SettingError(
            f"Cannot open {scheme}://{bucket}: {cause}. Check the store's credentials and settings "
            "in the environment, and that tensor-spaces[storage] is installed."
        ) from error


@lru_cache(16)
def _connect(scheme: str, bucket: str, *, unless_changed: Hashable) -> BucketClient:
    return BucketClient(scheme, bucket)
