"""Recognises a `Reader` without importing it, so that a call on files alone imports no gRPC."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeGuard

from spaces.adapters.shards import is_instance

if TYPE_CHECKING:
    from spaces.reader import Reader
    from spaces_client.client import Client


def is_reader(value: object) -> TypeGuard[Reader]:
    return is_instance(value, "spaces.reader", "Reader")


def client_if_reader(value: object) -> Client | None:
    if not is_reader(value):
        return None
    from spaces.reader import client_of_reader

    return client_of_reader(value)
