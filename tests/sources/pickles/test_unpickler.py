"""What the unpickler builds, what it refuses, and that no pickle makes it run code or run away."""

import collections
import functools
import io
import os
import pickle
import pickletools
import struct
import subprocess
import sys
import types
import uuid
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from spaces.sources.pickles.archive import load_archive
from spaces.sources.pickles.trust import Trust
from spaces.sources.pickles.unpickler import Unpickler
from spaces_core.errors import CheckpointError
from tests.caps import capped
from tests.sources.pickles import values
from tests.sources.pickles.values import Config, Phase, same, saved

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


class Call:
    """Pickles as a call, and as a state for the result."""

    def __init__(self, maker, *args, state=None):
        self.reduced = maker, args, state

    def __reduce__(self):
        return self.reduced


def using(*own):
    return Trust(own_values=lambda: own)


def load(data, trust=None):
    return Unpickler(data, "It", trust).load()


def test_plain_data_loads_as_torch_loads_it():
    for value in values.plain():
        data = saved(value)
        assert same(load_archive(data, "It"), torch.load(io.BytesIO(data), weights_only=False))


@pytest.mark.parametrize("protocol", range(2, 6))
def test_every_protocol_loads(protocol):
    for value in [*values.plain(), *values.of_own_classes(1)]:
        data = pickle.dumps(value, protocol)
        if b"_load_from_bytes" not in data:
            for form in (data, pickletools.optimize(data)):
                assert same(load(form, using(*values.of_own_classes(0))), pickle.loads(data)), value


def test_other_classes_load_only_if_the_state_uses_them_or_all_is_trusted():
    names = ["Config", "Position", "Slotted", "Table"]
    for name, fresh, value in zip(names, *map(values.of_own_classes, (0, 1)), strict=True):
        with pytest.raises(CheckpointError, match=rf"values\.{name}'.*trust=True"):
            load_archive(saved(value), "It")
        for trust in (using(fresh), Trust(everything=True)):
            assert same(load_archive(saved(value), "It", trust), value)
    with torch.serialization.safe_globals([values.Position]):
        assert load_archive(saved(values.Position(1, 2)), "It") == (1, 2)


def test_no_pickle_runs_code_whatever_the_state_holds(tmp_path):
    made = str(tmp_path / "made")
    evil = Call(os.mkdir, made)
    held = [evil, os.mkdir, subprocess.Popen, functools.partial(os.mkdir), Config(), eval]
    trust = using(*held, values.Slotted(0).advance, collections.deque())
    from_type = torch._tensor._rebuild_from_type_v2
    calls = [
        evil,
        Call(subprocess.Popen, ["mkdir", made]),
        Call(eval, f"__import__('os').mkdir({made!r})"),
        Call(from_type, os.mkdir, torch.Tensor, (made,), {}),
        Call(torch.storage._load_from_bytes, saved(evil)),
        Call(getattr, values.Slotted(0), "__class__"),
        Call(getattr, Config, "__init__"),
        Call(getattr, os.mkdir, "__call__"),
    ]
    pickles = [pickle.dumps(call, 2) for call in calls]
    # These call an object that the pickle has built, directly and as a method of another.
    bound = pickle.dumps(functools.partial(os.mkdir, made), 2)[:-1]
    pickles.append(bound + b")R.")
    # These change a class and a member of an enum, and make an instance of a class that is held.
    change = b"N}X\x04\x00\x00\x00rateK\x07s\x86b."
    pickles += [pickle.dumps(target, 2)[:-1] + change for target in (Config, Phase.DECAY)]
    pickles += [b"csubprocess\nPopen\n)\x81.", b"cthis\ns\n.", b"\x82\x01."]
    with torch.serialization.safe_globals([getattr]):
        for data in pickles:
            with pytest.raises(CheckpointError, match="trust=True"):
                load(data, trust)
    assert not os.path.exists(made) and "this" not in sys.modules
    assert Config.rate == 0.1 and not hasattr(Phase.DECAY, "rate")


def test_no_argument_makes_the_load_call_a_function_that_the_state_holds(tmp_path):
    held = functools.partial(os.mkdir, str(tmp_path / "made"))
    lookup, utils = collections.defaultdict(held, a=1), torch._utils
    duck = types.SimpleNamespace(detach=held, items=held)
    bits = np.random.MT19937(0).__reduce__()[0]
    key = {"bit_generator": "MT19937", "state": {"key": lookup, "pos": 0}}
    storage = torch.ones(1)._typed_storage()
    for call in (
        Call(utils._rebuild_parameter, duck, False, None),
        Call(utils._rebuild_parameter_with_state, torch.ones(1), False, None, duck),
        Call(utils._rebuild_qtensor, storage, 0, (1,), (1,), lookup, False, None),
        *(Call(bits, "MT19937", state=state) for state in (lookup, {"state": duck}, key)),
        Call(np.dtype, "V4", False, True, state=(3, "|", None, ("b",), lookup, 4, 1, 0)),
        Call(np.dtype, "M8", False, True, state=(4, "<", None, None, None, -1, -1, 0, lookup)),
        Call(types.SimpleNamespace, state={"__deepcopy__": held}),
    ):
        with pytest.raises(CheckpointError, match="in a way that pickle does not"):
            load_archive(saved(call), "It", using(functools.partial(os.mkdir)))
        assert not any(tmp_path.iterdir())


def test_torchs_own_safe_classes_are_filled_in_but_not_called():
    from torch.distributed.tensor import DeviceMesh, Shard

    assert load_archive(saved(Shard(1)), "It") == Shard(1)
    with pytest.raises(CheckpointError, match="DeviceMesh', which would run code"):
        load_archive(saved(Call(DeviceMesh, "cpu", [0])), "It")


def test_numpy_takes_no_bytes_for_pointers():
    reconstruct, empty, _ = np.empty(0).__reduce__()
    lying = Call(np.dtype, "O8", False, True, state=(3, "|", None, None, None, -1, -1, 0))
    generator = np.random.MT19937(0).__reduce__()
    for call in (
        Call(reconstruct, *empty, state=(1, (1,), lying, False, b"A" * 8)),
        Call(reconstruct, *empty, state=(1, (9,), np.dtype("O"), False, [])),
        Call(np.float32().__reduce__()[0], lying, b"A" * 8),
        Call(np.ndarray, (1,), "O", b"A" * 8),
        Call(generator[0], "MT19937", state={"state": {"key": [0] * 624, "pos": -(10**9)}}),
    ):
        with pytest.raises(CheckpointError):
            load(pickle.dumps(call, 2))


def bombs():
    """Small pickles that would take all memory, never end, or crash the process."""
    huge, doubled, key, pair = 1 << 40, [], (), b")" + b"q\x00h\x00\x86" * 64
    for _ in range(64):
        doubled, key = [doubled, doubled], (key, key)
    object.__setattr__(identifier := uuid.UUID(int=0), "int", key)
    reconstruct, empty, _ = np.empty(0).__reduce__()
    wide = np.dtype([("a", "O", (1 << 27,))])
    calls = [
        *(Call(kind, huge) for kind in (bytearray, bytes, torch.Tensor, torch.UntypedStorage)),
        *(Call(kind, range(huge)) for kind in (list, set, collections.deque, collections.Counter)),
        Call(np.ndarray, (huge,)),
        Call(reconstruct, *empty, state=(1, (1,), wide, False, [(None,)])),
        Call(values.fractions.Fraction, "1e999999999"),
        Call(values.random.Random, state=(2, range(huge), None)),
        Call(np.dtype, "i4", False, True, state=range(huge)),
        Call(Phase, key),
        doubled,
    ]
    shared = list(range(20_000))
    calls.append([Call(set, shared) for _ in shared])
    collisions = b"".join(
        b"\x8a\x10" + (n * (2**61 - 1)).to_bytes(16, "little") + b"N" for n in shared
    )
    return [
        *(pickle.dumps(call, 2) for call in calls),
        b"Nr\xff\xff\xff\x7f.",
        b"\x96" + struct.pack("<Q", huge) + b".",
        b"}" + pair + b"Ns.",
        b"}" + pickle.dumps(identifier, 2)[2:-1] + b"Ns.",
        b"})" + b"\x85" * 200_000 + b"Ns.",
        b"]" * 1000 + b"a" * 999 + b".",
        b"}(" + collisions + b"u.",
        b"ccollections\ndeque\nq\x00" + b"h\x00)R" * 100_000 + b"a" * 99_999 + b".",
        b"cqueue\ndeque\n" + pickle.dumps((range(huge),), 2)[:-1] + b"R.",
    ]


def refuse_bombs():
    for data in bombs():
        with pytest.raises(CheckpointError) as refusal:
            load(data, using(collections.deque(), Phase.DECAY))
        assert "MemoryError" not in str(refusal.value), data[:80]
    storage, rebuild = torch.ones(1)._typed_storage(), torch._utils._rebuild_tensor_v2
    outside = torch.sparse_coo_tensor([[9]], [1.0], (2,), check_invariants=False)
    archives = [saved(Call(rebuild, storage, 0, (1 << 30,), (1,), False, None)), saved(outside)]
    expanded = torch.ones(1).expand(1 << 40)
    archives.append(saved(expanded))
    expanded.numel = int
    archives.append(saved(expanded))
    with zipfile.ZipFile(deflated := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(bytes(1 << 20)))
    for data in (*archives, deflated.getvalue()):
        with pytest.raises(CheckpointError, match="trust=True"):
            load_archive(data, "It")


@pytest.mark.slow
def test_bombs_are_refused_under_a_cap():
    capped(refuse_bombs, seconds=20)


_keys = st.integers() | st.text(max_size=3) | st.binary(max_size=3) | st.tuples(st.integers())
_data = st.recursive(
    _keys | st.none() | st.booleans() | st.floats() | st.sets(_keys, max_size=3),
    lambda inner: (
        st.lists(inner, max_size=5).flatmap(lambda x: st.sampled_from([x, tuple(x)]))
        | st.dictionaries(_keys, inner, max_size=3)
    ),
    max_leaves=12,
)


@seeded
@given(_data, st.integers(2, 5))
def test_any_plain_data_comes_back(value, protocol):
    assert same(load(pickle.dumps(value, protocol)), value)


def load_mutants():
    random = values.random.Random(0)
    originals = [pickle.dumps(value, 2) for value in values.plain()]
    originals, loaded = [data for data in originals if len(data) < 600], 0
    for _ in range(4000):
        data, other = bytearray(random.choice(originals)), random.choice(originals)
        at, start = random.randrange(len(data)), random.randrange(len(other))
        data[at : at + random.randrange(3)] = other[start : start + random.choice([0, 1, 2, 40])]
        try:
            load(bytes(data))
            loaded += 1
        except CheckpointError as error:
            assert "MemoryError" not in str(error)
    return loaded


def test_a_changed_pickle_loads_or_is_refused():
    assert 100 < capped(load_mutants, seconds=20) < 3900
