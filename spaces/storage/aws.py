"""What S3 needs from boto3: its profiles, its credentials, and a listing that accepts any key.

obstore on its own reads no profile, and ignores AWS_EC2_METADATA_DISABLED.
"""

from __future__ import annotations

import errno
import os
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any

# obstore asks for the credentials again after this long. boto3 renews them before they expire, but
# only when it is asked.
_CREDENTIAL_SECONDS = 5
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


def store_options() -> dict[str, Any]:
    """The arguments for obstore's S3 client. An environment variable wins over the profile."""
    import boto3
    import botocore.session

    core = botocore.session.Session()
    session = boto3.Session(botocore_session=core)
    config = {"region": os.environ.get("AWS_REGION") or session.region_name}
    config["endpoint"] = _endpoint(core)
    options: dict[str, Any] = {"config": {name: value for name, value in config.items() if value}}
    if "AWS_ACCESS_KEY_ID" not in os.environ and not _is_unsigned():
        credentials = session.get_credentials()
        if credentials is None:
            raise ValueError("boto3 finds no credentials")
        options["credential_provider"] = partial(_current, credentials)
    return options


def list_folder(bucket: str, key: str, config: dict[str, str]) -> dict[str, Any]:
    """Like `BucketPath.listing`, but it leaves out the names that obstore cannot address."""
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    prefix = f"{key}/" if key else ""
    entries: dict[str, Any] = {}
    try:
        client = boto3.Session().client(
            "s3",
            region_name=config.get("region"),
            endpoint_url=config.get("endpoint"),
            config=Config(signature_version=UNSIGNED) if _is_unsigned() else None,
        )
        pages = client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=bucket, Prefix=prefix, Delimiter="/"):
            for folder in page.get("CommonPrefixes", ()):
                entries.setdefault(folder["Prefix"][len(prefix) : -1], None)
            for one in page.get("Contents", ()):
                entries[one["Key"][len(prefix) :]] = {"size": one["Size"], "e_tag": one["ETag"]}
    except (BotoCoreError, ClientError) as error:
        raise OSError(errno.EIO, str(error)) from None
    return {name: entry for name, entry in entries.items() if _is_addressable(name)}


def _is_addressable(name: str) -> bool:
    has_control_character = any(ord(letter) < 32 or ord(letter) == 127 for letter in name)
    return name not in ("", ".", "..") and not has_control_character


def _is_unsigned() -> bool:
    return os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")


def _endpoint(core: Any) -> str | None:
    from botocore.configprovider import ConfiguredEndpointProvider

    for name in _ENDPOINT_VARIABLES:
        if os.environ.get(name):
            return os.environ[name]
    if core.get_config_variable("ignore_configured_endpoint_urls"):
        return None
    provider = ConfiguredEndpointProvider(core.full_config, core.get_scoped_config(), "s3")
    endpoint: str | None = provider.provide()
    return endpoint


def _current(credentials: Any) -> dict[str, Any]:
    frozen = credentials.get_frozen_credentials()
    return {
        "access_key_id": frozen.access_key,
        "secret_access_key": frozen.secret_key,
        "token": frozen.token,
        "expires_at": datetime.now(timezone.utc) + timedelta(seconds=_CREDENTIAL_SECONDS),
    }
