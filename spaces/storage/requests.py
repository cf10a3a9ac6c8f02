"""Makes one request to an object store, and turns obstore's errors into `OSError`s."""

from __future__ import annotations

import errno
import itertools
import threading
from collections.abc import Callable
from typing import TypeVar

from obstore import exceptions

from spaces_core.threads.workers import call_aside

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


def call(request: Callable[[], Result], can_repeat: Callable[[], bool] = lambda: True) -> Result:
    """Make a request, and repeat it if its answer breaks off while `can_repeat()` is true.

    obstore itself repeats a request that gets no answer. `FileExistsError` means that the request's
    condition failed: the object is not the expected version.
    """
    for attempt in itertools.count():
        try:
            if threading.current_thread() is not threading.main_thread():
                return request()
            # obstore does not look for a Ctrl-C while it waits.
            return call_aside(request)
        except (exceptions.BaseError, FileNotFoundError, NotImplementedError, ValueError) as error:
            text = " ".join(str(error).partition("Debug source:")[0].split())
            if "response body" not in text or attempt == RETRIES or not can_repeat():
                raise OSError(_code(error, text), text.rstrip(".")) from None
    raise AssertionError


def _code(error: Exception, text: str) -> int:
    if type(error) in _CODES:
        return _CODES[type(error)]
    return next((code for words, code in _CODES_IN_TEXT.items() if words in text), errno.EIO)
