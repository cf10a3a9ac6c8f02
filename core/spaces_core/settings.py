"""Settings that come from an argument, or else from a SPACES_* variable."""

from __future__ import annotations

import os
from collections.abc import Iterable

from spaces_core import limits
from spaces_core.arguments import expect
from spaces_core.errors import AuthenticationError, LimitError, SettingError
from spaces_core.net import nixl_agent

# The names of the routes, with the fastest first.
ALL_ROUTES = ("local", "mapped", "direct", "nixl", "stream", "grpc")
# The routes that are allowed unless the user lists others.
ROUTES = tuple(route for route in ALL_ROUTES if route != "nixl")
_MAX_TOKEN_BYTES = 1024


def environ(name: str) -> str:
    """The value of a variable, or "" if the user has not set it."""
    value = os.environ.get(name, "").strip()
    # For a Service named x, Kubernetes puts X_PORT=tcp://host:port into every pod of the namespace.
    return "" if name.endswith("_PORT") and "://" in value else value


def variable(name: str) -> str | None:
    """The value of SPACES_<name>. A blank one counts as not set."""
    return environ(f"SPACES_{name}") or None


def flag(name: str) -> bool:
    value = (variable(name) or "0").lower()
    if value not in ("0", "1", "false", "true", "no", "yes", "off", "on"):
        raise SettingError(f"SPACES_{name} is {value!r}. Set it to 0 or 1.")
    return value in ("1", "true", "yes", "on")


def routes(given: Iterable[str] | str | None) -> frozenset[str]:
    """The allowed routes: those given, or else those in SPACES_ROUTES, or else the default."""
    expect(given, Iterable, "routes", optional=True)
    listed = (variable("ROUTES") or ROUTES) if given is None else given
    if isinstance(listed, str):
        listed = listed.replace(",", " ").split()
    chosen = frozenset(str(route).strip().lower() for route in listed)
    if not chosen or not chosen <= set(ALL_ROUTES):
        raise SettingError(
            f"{'SPACES_ROUTES' if given is None else 'routes'} lists {sorted(chosen)}. Choose one "
            f"or more of {', '.join(ALL_ROUTES)}."
        )
    if "nixl" in chosen:
        nixl_agent.library()
    return chosen


def token(given: str | None) -> str | None:
    """The token that was given, or else SPACES_TOKEN, or else None."""
    value = variable("TOKEN") if given is None else given
    if value is None:
        return None
    if not (
        isinstance(value, str)
        and 0 < len(value) <= _MAX_TOKEN_BYTES
        and value.isascii()
        and value.isprintable()
        and value == value.strip()
    ):
        raise AuthenticationError(
            f"A token must be 1 to {_MAX_TOKEN_BYTES} printable ASCII characters, with no space "
            "or line break at either end."
        )
    return value


def pin_ttl() -> float:
    """How long a reader's pin lasts unless the reader renews it."""
    text = variable("LEASE")
    try:
        seconds = limits.PIN_TTL if text is None else float(text)
    except ValueError:
        raise SettingError(f"SPACES_LEASE is {text!r}. Set it to a number of seconds.") from None
    if not 0 < seconds <= limits.MAX_PIN_TTL:
        raise LimitError(
            f"SPACES_LEASE is {text}. A lease is above 0 and at most "
            f"{limits.MAX_PIN_TTL:g} seconds."
        )
    return seconds


# The cores that this process may run on.
CORES = len(os.sched_getaffinity(0))
