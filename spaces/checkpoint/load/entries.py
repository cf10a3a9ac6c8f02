"""Decides what takes the place of each tensor and plain value of a state that is being loaded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from spaces.adapters.fingerprint import TensorPointers
from spaces.adapters.leaves import Leaf, is_leaf
from spaces.binding.binding import Binding, Problem, raise_if_any
from spaces.binding.mapping import Inputs, Origin, names_in
from spaces.binding.target import LocalTarget
from spaces.checkpoint.load.modules import HookedModules, ModelChanges
from spaces.checkpoint.load.naming import KeyMatch
from spaces.checkpoint.state import generators
from spaces.checkpoint.state.restoring import Entry
from spaces.checkpoint.state.tree import Tree
from spaces.sources.paths import Path, is_inside, key_of, nest, stem_of
from spaces_client.tensor import RemoteTensor
from spaces_core.errors import LayoutError, LimitError, TensorNotFoundError
from spaces_core.host.tensors import allocate
from spaces_core.limits import check_amount
from spaces_core.wording import abbreviate

_ADVICE = "Build the state as it was saved, or see `prefix`, `mapping`, `cast` and `allow_missing`."
_MOST_RANKS = 1 << 20


class Requests:
    """Collects what the parts of a plan ask of the source, and what they find wrong.

    Tensors are only listed here, and filled later. Plain values are read at once.
    """

    def __init__(self, saved: KeyMatch, cast: bool, allow_missing: bool) -> None:
        self.saved, self.cast, self.allow_missing = saved, cast, allow_missing
        # The plain values that have been read, by their keys.
        self.values: dict[str, Any] = {}
        # The state's keys for which the source has nothing.
        self.missing: list[str] = []
        self._leaves: dict[str, Leaf] = {}
        self._origins: dict[str, Origin | Inputs | None] = {}
        self._problems: list[Problem] = []

    def fill(self, key: str, leaf: Leaf, saved_key: str | None = None) -> None:
        """Ask for a tensor to be filled, from its own key unless a `saved_key` is given."""
        saved, saved_key = self.saved, saved_key or key
        origin: Origin | Inputs | None = None
        if saved_key in saved:
            origin = saved.origins[saved_key]
        elif key in saved.mapped.computed:
            origin = saved.mapped.origins[key]
        self._leaves[key], self._origins[key] = leaf, origin
        saved.used.update(name for name in names_in(origin) if name in saved.contents)

    def new(self, key: str) -> Any:
        """What was saved under a key: a plain value, an empty dict, or a tensor to be filled."""
        if key not in self.saved.tensors:
            self.fetch([key])
            return self.values.get(key, {})
        if key not in self._leaves:
            self.fill(key, self.allocate(key))
        return self._leaves[key]

    def allocate(
        self, key: str, dtype: torch.dtype | None = None, device: torch.device | str = "cpu"
    ) -> torch.Tensor:
        """A new tensor of a key's saved shape, which is only the source's word."""
        contents, (shape, saved_dtype) = self.saved.contents, self.saved.tensors[key]
        contents.catalog.check_saved(contents.view(self.saved.origins[key]))
        try:
            return allocate(shape, dtype or saved_dtype, device)
        except RuntimeError as error:
            raise LimitError(
                f"{key!r} {list(shape)} in {contents} does not fit in memory. Load it into a "
                "sharded tensor, or leave it out."
            ) from error

    def fetch(self, keys: Iterable[str]) -> None:
        """Read the plain values among these keys together, as each read may be a request."""
        wanted = [key for key in keys if key in self.saved.values and key not in self.values]
        self.values.update(zip(wanted, self.saved.read_values(wanted)))

    def refuse(self, key: str, reason: object) -> None:
        self._problems.append(Problem(LayoutError, f"{key!r} ({reason})"))

    def bind(self) -> tuple[Binding, list[torch.Tensor]]:
        """Match the tensors with the source, and raise for all that is wrong with the state.

        Returns the binding, and the plain tensors that it refers to.
        """
        contents, pointers = self.saved.contents, TensorPointers(self._leaves.values())
        target = LocalTarget(self._leaves, pointers)
        binding = Binding(target, self._origins, contents.catalog, self.cast)
        self.missing = binding.missing + self.missing
        problems = binding.problems + self._problems
        if self.missing and not self.allow_missing:
            text = f"nothing was saved for {abbreviate(list(map(self._as_asked, self.missing)))}"
            unused = self.saved.unused()
            hint = f"The source has other keys, such as {unused[0]!r}." if unused else ""
            problems.append(Problem(TensorNotFoundError, text, hint))
        raise_if_any(problems, f"The state does not fit {contents}, and was not changed", _ADVICE)
        return binding, pointers.tensors

    def _as_asked(self, key: str) -> str:
        names = names_in(self.saved.mapped.origins.get(key))
        return f"{key!r} (mapped to {', '.join(map(repr, names))})" if names else repr(key)


class EntryPlanner:
    """Most tensors are filled in place. The others are replaced, or grown, after the read."""

    def __init__(
        self, tree: Tree, requests: Requests, hooked: HookedModules, models: ModelChanges
    ) -> None:
        self._tree, self._requests, self._hooked, self._models = tree, requests, hooked, models
        self._saved = requests.saved
        # Each empty tensor, with the one that it is to become.
        self._grown: list[tuple[torch.Tensor, torch.Tensor]] = []
        # The first key of each tensor that is a single number of an object, by the tensor's id.
        self._numbers: dict[int, str] = {}
        # For two keys of one such tensor that were saved apart: the tensor and the second value.
        self._parted: dict[tuple[str, str], tuple[torch.Tensor, torch.Tensor]] = {}

    def add(self, key: str, entry: Entry) -> Any:
        """Returns what will be in the entry's place once the tensors are filled."""
        if isinstance(entry.value, RemoteTensor):
            raise LayoutError(
                f"{key!r} is a RemoteTensor, which can only be read. Load into the module or the "
                "tensor behind it, inside `with space.update():`."
            )
        if key in self._saved.skipped:
            return entry.value
        return self._add_leaf(key, entry) if is_leaf(entry.value) else self._add_value(key, entry)

    def grow_empty_tensors(self) -> None:
        for leaf, tensor in self._grown:
            leaf.data = tensor.to(leaf.device)

    def check_numbers_apart(self) -> None:
        """Call this once the objects have taken their state."""
        for (first, second), (leaf, value) in self._parted.items():
            if torch.equal(leaf.cpu(), value):
                raise LayoutError(
                    f"{first!r} and {second!r} were saved with different values, but their object "
                    f"keeps them in one tensor, so both now have the value of {second!r}. Give "
                    "each a tensor of its own, and load again."
                )

    def _add_value(self, key: str, entry: Entry) -> Any:
        saved, requests = self._saved, self._requests
        if key in saved:
            value = requests.new(key)
            for pair in generators.pairs(entry.value, value):
                here, was = map(generators.kind_of, pair)
                if here != was:
                    requests.refuse(key, f"saved as {was}, here {here}")
            return value
        # The saved value may have been a container that this one has not grown into yet.
        paths, depth = saved.paths, len(entry.path)
        inside = [
            k for k in saved.under(key) if paths[k][depth:] and key_of(paths[k][:depth]) == key
        ]
        if inside:
            requests.fetch(inside)
            return nest((paths[k][depth:], requests.new(k)) for k in inside)
        if key in paths:
            return {}
        if not isinstance(entry.value, Mapping):
            requests.missing.append(key)
        return entry.value

    def _add_leaf(self, key: str, entry: Entry) -> Any:
        saved, leaf = self._saved, entry.value
        kind = saved.tensors.get(key)
        is_plain = type(leaf) is torch.Tensor
        if is_plain and kind is not None and kind.shape != leaf.shape:
            if self._takes_any_size(key, entry):
                leaf = self._requests.allocate(key, device=leaf.device)
            elif not leaf.numel() and not leaf.is_meta:
                self._grown.append((leaf, self._requests.allocate(key, leaf.dtype)))
                self._requests.fill(key, self._grown[-1][1])
                return leaf
        elif self._is_open(entry):
            if key not in saved and key not in saved.mapped.computed and not _is_weight(key, entry):
                # A fresh object's entries may share a tensor by chance, so that is not a tie.
                self._requests.missing.append(key)
                return leaf
            if is_plain and leaf.numel() == 1:
                leaf = self._own_number(key, leaf)
        leaf = self._models.parted.get(key, leaf)
        self._requests.fill(key, self._hooked.target(leaf))
        return leaf

    def _is_open(self, entry: Entry) -> bool:
        branch = self._tree.branches.get(entry.path[:-1])
        return branch is not None and branch.is_open

    def _takes_any_size(self, key: str, entry: Entry) -> bool:
        """Whether only the checkpoint can know the size of a tensor, which is then replaced."""
        if _is_weight(key, entry):
            return False
        leaf, (shape, dtype) = entry.value, self._saved.tensors[key]
        is_bytes = leaf.dtype is dtype is torch.uint8 and leaf.ndim == len(shape) == 1
        return (is_bytes and self._is_open(entry)) or is_inside(entry.path, self._tree.unsized)

    def _own_number(self, key: str, leaf: torch.Tensor) -> torch.Tensor:
        """An object's fresh numbers may be one tensor until they differ, as a scheduler's are."""
        keys = self._numbers.setdefault(id(leaf), key), key
        if keys[0] == key or not set(keys) <= self._saved.tensors.keys():
            return leaf
        one, other = map(self._saved.read_tensor, keys)
        if torch.equal(one, other):
            return leaf
        self._parted[keys] = leaf, other
        return leaf.clone()


def _is_weight(key: str, entry: Entry) -> bool:
    """Whether an entry is a module's parameter or buffer, wherever the module is."""
    return entry.owner == "module" and "._extra_state" not in f".{key}"


def resize_per_rank(tree: Tree, requests: Requests) -> tuple[dict[Path, Any], list[str]]:
    """Returns this rank's results of the `resize` functions, and the keys that stay as they are."""
    saved, resized, kept = requests.saved, {}, []
    for path, saved_size in saved.other_sizes.items():
        resize, (rank, size) = tree.per_rank[path].resize, tree.rank_and_size
        inside = (key for key, entry in tree.entries.items() if is_inside(entry.path, [path]))
        if resize == "keep" or saved.unmapped.issuperset(inside):
            kept.append(key_of(path))
        elif saved_size == size:
            requests.missing.append(stem_of(path) + tree.rank_key)
        elif callable(resize):
            resized[path] = resize(_values_of_all_ranks(saved, path), rank, size)
        else:
            raise LayoutError(
                f"{key_of(path)!r} was saved by each of {saved_size} ranks, and this job has "
                f"{size}. The state was not changed. Give its PerRank a function "
                "`resize(saved_values, rank, world_size)` that makes each rank's value, or "
                '`resize="keep"` to go on with the values that the ranks have now.'
            )
    return resized, kept


def _values_of_all_ranks(saved: KeyMatch, path: Path) -> list[Any]:
    """The saved values in the order of their ranks, with None for a rank that had no such key."""
    size, stem, contents = saved.other_sizes[path], saved.prefix + stem_of(path), saved.contents
    check_amount(size, _MOST_RANKS, f"{key_of(path)!r} in {contents}", "ranks")
    keys_by_rank: dict[str, list[str]] = {}
    for key in contents.keys:
        if key.startswith(stem):
            keys_by_rank.setdefault(key[len(stem) :].partition(".")[0], []).append(key)
    ranks = [f"rank_{rank}_of_{size}" for rank in range(size)]
    keys = [key for rank in ranks for key in keys_by_rank.get(rank, ())]
    saved.used.update(filter(contents.__contains__, keys))
    plain = [key for key in keys if key in contents.values]
    found = dict(zip(plain, contents.read_values(plain)))
    found |= {key: contents.read_tensor(key) for key in keys if key in contents.tensors}

    def value_of(rank: str) -> Any:
        items = []
        for key in keys_by_rank[rank]:
            steps = contents.catalog.paths.get(key, ())
            if rank not in steps:
                steps = tuple(key.split("."))
            # A key that is neither a tensor nor a plain value was an empty dict.
            items.append((steps[steps.index(rank) + 1 :], found.get(key, {})))
        return nest(items)

    return [value_of(rank) if rank in keys_by_rank else None for rank in ranks]
