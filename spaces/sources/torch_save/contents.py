"""Lists the tensors and plain values in the record of a saved state. Pure, with no I/O.

The keys are those that `save` would give the same state. A bad record may raise any exception.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from math import prod
from operator import mul
from typing import Any, NamedTuple

from spaces.sources.paths import Path, key_of, step_into
from spaces.sources.pickles.archive_format import STORAGE_CLASSES
from spaces.sources.pickles.machine import RefusedError, too_deep
from spaces.sources.ranges import SLAB_BYTES
from spaces.sources.torch_save.records import Call, Recorder, called, name_of, pickled
from spaces_core.dtypes import ITEMSIZE, VALUE
from spaces_core.geometry.boxes import Shape, row_major
from spaces_core.limits import MAX_DEPTH, MAX_TENSORS, check_amount, check_name, check_shape

# How many bytes a file's expanded tensors may have beyond those that it stores for them.
MAX_EXPANSION = 1 << 30

_DTYPES = {f"torch.{name}": name for name in ITEMSIZE if name != VALUE}
_STORAGE_DTYPES = {kind: name for name, kind in STORAGE_CLASSES.items()}
_REBUILD = "torch._utils._rebuild_"
_DICTS = ("collections.OrderedDict", "collections.defaultdict")
# What a key costs beyond its characters, in the units of `Machine.spend`.
_KEY_WORK = 32


class Tensor(NamedTuple):
    """A view of a storage. Its offset and its strides count elements."""

    storage: str
    dtype: str
    offset: int
    shape: Shape
    strides: Shape

    @property
    def is_row_major(self) -> bool:
        steps = zip(self.shape, self.strides, row_major(self.shape))
        return all(length == 1 or one == other for length, one, other in steps)

    @property
    def span(self) -> int:
        """The elements from the first one to the last, including any that it skips."""
        last = sum(map(mul, self.shape, self.strides)) - sum(self.strides)
        return last + 1 if all(self.shape) else 0


class Value(NamedTuple):
    pickled: bytes
    storages: list[str]


def storage_sizes(identities: Iterable[Any]) -> dict[str, int]:
    """The bytes of each storage, by its key."""
    sizes: dict[str, int] = {}
    for label, kind, key, _, count, *view in identities:
        if (label, type(key), type(count)) != ("storage", str, int) or count < 0 or any(view):
            raise ValueError("it describes a storage in a way that torch does not")
        size = count * _itemsize_of(kind)
        if sizes.setdefault(key, size) != size:
            raise ValueError(f"it gives the storage {key[:80]!r} two sizes")
    return sizes


def _itemsize_of(kind: Any) -> int:
    dtype = _STORAGE_DTYPES.get(kind.name)
    # The storages of quantized tensors are the others.
    return ITEMSIZE[dtype] if dtype else 4 if kind.name == "QInt32Storage" else 1


class Contents:
    """`sizes` has the bytes of each storage, and `where` names the file in errors."""

    def __init__(
        self, root: Any, recorder: Recorder, sizes: dict[str, int], protocol: int, where: str
    ) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, Value] = {}
        # The place of each key in the saved tree. Any key beyond those above is an empty dict.
        self.paths: dict[str, Path] = {}
        # The size of the pickle.
        self.nbytes = recorder.end
        self._spend, self._sizes, self._protocol = recorder.spend, sizes, protocol
        self._where, self._expansion = where, 0
        items = dict(enumerate(root)) if type(root) in (list, tuple) else self._as_dict(root)
        if items is None:
            raise RefusedError(
                "it holds a single tensor or object, such as a whole model, and not a dict. Save "
                "its state_dict(), or read it with torch.load"
            )
        self._add_items((), items)

    def _add_items(self, path: Path, branch: dict[Any, Any] | list[Any]) -> None:
        if len(path) >= MAX_DEPTH:
            raise too_deep()
        for key, node in branch.items() if isinstance(branch, dict) else enumerate(branch):
            self._add(step_into(path, branch, key), node)

    def _add(self, path: Path, node: Any) -> None:
        key = key_of(path)
        check_name(key)
        self._spend(_KEY_WORK + len(key))
        items = self._as_dict(node)
        if items or (type(node) is list and self._has_keys(node, len(path))):
            self._add_items(path, items or node)
            return
        if self.paths.setdefault(key, path) is not path:
            raise RefusedError(f"two of its entries have the key {key!r}. Rename one")
        check_amount(len(self.paths), MAX_TENSORS, self._where, "keys")
        if items is not None:
            return
        tensor = self._as_tensor(node, f"{key!r} in {self._where}")
        if tensor is not None:
            self.tensors[key] = tensor
            return
        self.values[key] = Value(*pickled(node, self._protocol))
        self._spend(len(self.values[key].pickled))

    def _as_dict(self, node: Any) -> dict[Any, Any] | None:
        """A dict's items, or None for any other node and for a dict whose keys make no names."""
        maker, args = called(node)
        if maker in _DICTS:
            # Python 2 gave an OrderedDict its items as an argument.
            pairs = [*(args[0] if maker == _DICTS[0] and args else ()), *node.pairs]
        elif type(node) is dict:
            pairs = list(node.items())
        else:
            return None
        self._spend(len(pairs))
        is_named = all(type(key) is str or _is_small_number(key) for key, _ in pairs)
        return dict(pairs) if is_named else None

    def _has_keys(self, items: list[Any], depth: int) -> bool:
        """Whether a list holds a dict or a tensor. Any other list is one plain value."""
        if depth >= MAX_DEPTH:
            raise too_deep()
        self._spend(1 + len(items))
        for item in items:
            maker = called(item)[0]
            if type(item) is dict or maker in _DICTS or "._rebuild_" in maker:
                return True
            if type(item) is list and self._has_keys(item, depth + 1):
                return True
        return False

    def _as_tensor(self, node: Any, what: str) -> Tensor | None:
        """None for all but a plain dense tensor, since only that can be read by range."""
        maker, args = called(node)
        if maker.startswith(f"{_REBUILD}parameter"):
            maker, args = called(args[0])
        if maker == "torch._tensor._rebuild_from_type_v2" and name_of(args[1]) == "torch.Tensor":
            maker, args = name_of(args[0]), args[2]
        if maker not in (f"{_REBUILD}tensor", f"{_REBUILD}tensor_v2", f"{_REBUILD}tensor_v3"):
            return None
        storage, offset, sizes, strides, *more = args
        if type(storage) is not Call or storage.code != pickle.BINPERSID:
            raise ValueError("it has a tensor with no storage")
        _, kind, key, *_ = storage.operands[0]
        dtype, flags = _STORAGE_DTYPES.get(kind.name), more[2:]
        if maker.endswith("v3"):
            dtype, flags = _DTYPES.get(name_of(more[2])), more[3:]
        # The flags say that the tensor is a conjugate or a negative view.
        if dtype is None or any(flags):
            return None
        shape = check_shape(sizes, what)
        is_sound = all(type(n) is int and 0 <= n < 1 << 62 for n in (offset, *strides))
        if not is_sound or len(strides) != len(shape):
            raise ValueError("it has a tensor whose offset or strides are no sizes")
        tensor, itemsize = Tensor(key, dtype, offset, shape, tuple(strides)), ITEMSIZE[dtype]
        span = tensor.span
        if span and (offset + span) * itemsize > self._sizes[key]:
            raise ValueError("it has a tensor that is larger than its storage")
        self._expansion += max(0, prod(shape) - span) * itemsize
        check_amount(self._expansion, MAX_EXPANSION, self._where, "bytes in expanded tensors")
        # Reading such a view by range would go over the same bytes again and again.
        return None if span * itemsize > SLAB_BYTES and _overlaps_itself(tensor) else tensor


def _is_small_number(key: Any) -> bool:
    return type(key) is float or (isinstance(key, int) and key.bit_length() < 60)


def _overlaps_itself(tensor: Tensor) -> bool:
    reach = 0
    for stride, length in sorted(zip(tensor.strides, tensor.shape)):
        if length > 1 and 0 < stride <= reach:
            return True
        reach += (length - 1) * stride
    return False
