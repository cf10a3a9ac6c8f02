"""Opens a bucket with the environment's credentials, and makes requests that raise `OSError`s."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable, Hashable
from datetime import timedelta
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from obstore import exceptions
from obstore.store import from_url

from spaces.storage import aws
from spaces_core.errors import SettingError
from spaces_core.threads.workers import call_aside

# The kinds of Google credential files that obstore cannot read, and names in its error.
_FEDERATED = ("external_account", "impersonated_service_account")

Result = TypeVar("Result")

# A request is repeated up to RETRIES times, with pauses that grow from the first to the longest.
RETRIES, FIRST_PAUSE, LONGEST_PAUSE = 12, 0.1, 10.0
PAUSE_GROWTH = 3
# A request that has moved no byte for this long is repeated.
SILENT_SECONDS = 60.0
# No request is repeated after this long.
RETRY_SECONDS = 3 * SILENT_SECONDS

_CODES = {
    exceptions.NotFoundError: errno.ENOENT,
    FileNotFoundError: errno.ENOENT,
    exceptions.AlreadyExistsError: errno.EEXIST,
    exceptions.PreconditionError: errno.EEXIST,
    exceptions.PermissionDeniedError: errno.EACCES,
    exceptions.UnauthenticatedError: errno.EACCES,
    exceptions.InvalidPathError: errno.EILSEQ,
    exceptions.NotSupportedError: errno.ENOTSUP,
    NotImplementedError: errno.ENOTSUP,
}
# For some requests, obstore has no exception type for these answers, and only names them in its
# message.
_CODES_IN_TEXT = {
    "403 Forbidden": errno.EACCES,
    "AccessDenied": errno.EACCES,
    "501 Not Implemented": errno.ENOTSUP,
    "NotImplemented": errno.ENOTSUP,
}


class BucketClient:
    """obstore's clients for one bucket, which all paths in the bucket share."""

    def __init__(self, scheme: str, bucket: str) -> None:
        self.scheme, self.bucket = scheme, bucket
        self._options = aws.store_options() if scheme == "s3" else {}
        self.store = self._open(RETRIES)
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
                "read_timeout": timedelta(seconds=SILENT_SECONDS),
                "timeout": timedelta(hours=1),
            },
            "retry_config": {
                "max_retries": retries,
                "retry_timeout": timedelta(seconds=RETRY_SECONDS),
                "backoff": {
                    "init_backoff": timedelta(seconds=FIRST_PAUSE),
                    "max_backoff": timedelta(seconds=LONGEST_PAUSE),
                    "base": PAUSE_GROWTH,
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


def call(request: Callable[[], Result], can_repeat: Callable[[], bool] = lambda: True) -> Result:
    """Make a request, and repeat it if its answer breaks off while `can_repeat()` is true.

    obstore itself repeats a request that gets no answer. `FileExistsError` means that the request's
    condition failed: the object is not the expected version.
    """
    retries_left = RETRIES
    while True:
        try:
            if threading.current_thread() is not threading.main_thread():
                return request()
            # obstore does not look for a Ctrl-C while it waits.
            return call_aside(request)
        except (exceptions.BaseError, FileNotFoundError, NotImplementedError, ValueError) as error:
            text = " ".join(str(error).partition("Debug source:")[0].split())
            if "response body" not in text or not retries_left or not can_repeat():
                raise OSError(_code(error, text), text.rstrip(".")) from None
        retries_left -= 1


def _code(error: Exception, text: str) -> int:
    if type(error) in _CODES:
        return _CODES[type(error)]
    return next((code for words, code in _CODES_IN_TEXT.items() if words in text), errno.EIO)
