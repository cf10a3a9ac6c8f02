"""Turns a user's path or URL into a `Location`."""

from __future__ import annotations

import os
import re
from typing import Any

from spaces.storage.base import Location
from spaces.storage.local import LocalPath
from spaces_core.arguments import local_path
from spaces_core.errors import SettingError

_SCHEMES = ("s3", "gs", "az")
_URL = re.compile(r"(?P<scheme>[\w+]+)://(?P<bucket>[^/]*)/?(?P<key>.*)", re.DOTALL)


def locate(value: Any, name: str = "path") -> Location:
    """The location that `value` means. `name` is the argument's name, for errors."""
    if isinstance(value, Location):
        return value
    path = local_path(value, name)
    text = os.fspath(value)
    if not text:
        raise SettingError(f"`{name}` is empty. Pass a folder, or a URL such as s3://bucket/run.")
    url = _URL.fullmatch(text)
    if url:
        return _in_bucket(text, url["scheme"].lower(), url["bucket"], url["key"])
    if text.startswith(tuple(f"{scheme}:/" for scheme in _SCHEMES)):
        raise SettingError(
            f"{text!r} looks like a URL that has lost a slash, as it does in a pathlib.Path. Pass "
            "it as a str."
        )
    # A background save must not follow a later change of directory.
    return LocalPath(path.absolute())


def _in_bucket(url: str, scheme: str, bucket: str, key: str) -> Location:
    if scheme not in _SCHEMES or not bucket:
        raise SettingError(
            f"{url!r} is not a folder of a file system, or of a bucket at s3://, gs:// or az://. "
            "For other storage, use dcp.save with a RemoteTensorPlanner."
        )
    try:
        from spaces.storage.bucket import BucketPath
        from spaces.storage.connection import connect
    except ModuleNotFoundError as error:
        raise SettingError(
            f"{url} needs {error.name}. Run: pip install 'tensor-spaces[storage]'"
        ) from None
    return BucketPath(f"{scheme}://{bucket}", "", connect(scheme, bucket)) / key
