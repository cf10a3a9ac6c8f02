"""The errors that users catch, and the two signals that make a read try again."""

from __future__ import annotations

from collections.abc import Sequence

from spaces_core.wording import printable


class SpacesError(Exception):
    """The base of every error that this library raises on purpose."""

    def __str__(self) -> str:
        # KeyError would show the message as a quoted repr.
        return printable(Exception.__str__(self), keep="\n")


class TensorNotFoundError(SpacesError, KeyError):
    """No rank has registered the name."""


class IncompleteTensorError(SpacesError, LookupError):
    """Part of the range has no holder."""


class LayoutError(SpacesError, ValueError):
    """A shape, a box or a tensor's memory is not what the operation needs."""


class DtypeError(LayoutError, TypeError):
    """A dtype differs from the one that is needed, or cannot be published."""


class IndexingError(LayoutError, IndexError):
    """An index or a dimension does not fit the view."""


class VersionConflictError(SpacesError, RuntimeError):
    """The holders did not agree on one version in time."""


class PeerUnavailableError(SpacesError, ConnectionError):
    """A rank that is needed is dead, cut off or too slow."""


class AuthenticationError(SpacesError, PermissionError):
    """The token is missing or wrong."""


class LimitError(SpacesError, ValueError):
    """A request, a file or a state is past one of the documented limits."""


class ClosedError(SpacesError, RuntimeError):
    """The space is closed, or belongs to the process that this one was forked from."""


class ProtocolError(SpacesError, ValueError):
    """A message is malformed, or comes from another version of the protocol."""


class RankFailedError(SpacesError, RuntimeError):
    """A rank that `dist_run` started raised, died or overran."""


class SettingError(SpacesError, ValueError):
    """An argument or a variable has a value that cannot be used."""


class ArgumentError(SpacesError, TypeError):
    """An argument is of the wrong type."""


class DeviceError(SettingError, RuntimeError):
    """A device is unknown to torch, or did not finish its work in time."""


class CheckpointError(SpacesError, OSError):
    """A checkpoint's files cannot be written, or are missing or damaged."""


class WeightsDifferError(SpacesError, ValueError):
    """A target does not hold the version that it was compared with."""

    # The target's first entry that differs, all that do, and the version.
    name = ""
    names: Sequence[str] = ()
    version: int | None = None

    @classmethod
    def of(cls, names: Sequence[str], version: int) -> WeightsDifferError:
        others = f", and so do {len(names) - 1} more" if names[1:] else ""
        error = cls(
            f"{names[0]!r} differs from version {version}{others}. The target holds another "
            "version, was filled with another mapping, or has been changed since. Pull again."
        )
        error.name, error.names, error.version = names[0], list(names), version
        return error


class PieceGoneError(SpacesError):
    """A planned piece was replaced or unregistered. The reader plans again."""


class RacedError(SpacesError):
    """The holder was inside update() during the read. The reader pins and tries again."""


class VersionGoneError(VersionConflictError):
    """The one version that a read asks for has been replaced or skipped."""


class WrongPeerError(PeerUnavailableError):
    """The rank's process is gone: nothing listens at its address, or another process does."""


def error_named(kind: str, message: str) -> SpacesError:
    """Rebuild an error that crossed the network as its class name and its message."""
    found = globals().get(kind)
    if isinstance(found, type) and issubclass(found, SpacesError):
        return found(message)
    return SpacesError(message)


def storage_moved(name: str, rank: int) -> LayoutError:
    """The error for published memory that is no longer where it was registered."""
    return LayoutError(
        f"The memory of {name!r} on rank {rank} was moved or freed outside update(). Register "
        "the tensor again, or make such changes inside `with space.update():`."
    )


def device_timed_out(device: object, seconds: float) -> DeviceError:
    return DeviceError(
        f"{device} did not finish its queued work within {seconds:.3g} s. Check whether it is in a "
        "collective that waits for another rank, or allow a longer timeout."
    )


def held_too_long(rank: int) -> VersionConflictError:
    return VersionConflictError(
        f"Rank {rank} went on training before this read had ended, as it waits for readers no "
        "longer than its max_hold. Have it publish with snapshot(), whose readers may take their "
        "time."
    )


def read_inside_update(rank: int) -> VersionConflictError:
    return VersionConflictError(
        f"Rank {rank} cannot read its own live pieces from inside update(), where they have no "
        "version. Read before the block or after it."
    )
