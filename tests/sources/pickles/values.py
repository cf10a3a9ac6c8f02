"""Values that training states hold, and a way to tell that one came back as it was."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import pathlib
import random
import types
import typing
import uuid

import numpy as np
import torch

from spaces.checkpoint.state.values import identify


class Phase(enum.Enum):
    WARMUP = 1
    DECAY = 2


@dataclasses.dataclass(frozen=True)
class Best:
    loss: float
    phase: Phase


@dataclasses.dataclass
class Config:
    class Kind(enum.IntFlag):
        A = 1
        B = 2

    rate: float = 0.1
    kind: Kind = Kind.A
    best: Best | None = None
    activation: typing.Any = torch.nn.functional.relu


class Position(typing.NamedTuple):
    epoch: int
    offset: int


class Slotted:
    __slots__ = ("count",)

    def __init__(self, count):
        self.count = count

    def advance(self):
        self.count += 1


class Table(dict):
    pass


def plain():
    """Values that load into any state."""
    tagged, cyclic = torch.arange(3.0), [1]
    tagged.note = "tag"
    cyclic.append(cyclic)
    fields = np.dtype([("a", "<i2"), ("b", ">f8", (2,)), ("c", "O")], align=True)
    return [
        *(None, True, -1, 2**200, float("inf"), 1j, "é\ud800", b"", b"\xff", bytearray(b"a"), ...),
        *({1, "a"}, frozenset({(1, 2)}), range(3), slice(1, None), {(1, 2.5): [()]}, cyclic),
        io.BytesIO(b"extra state"),
        collections.Counter({3: 1}),
        collections.defaultdict(list, a=[1]),
        collections.defaultdict(collections.deque, a=collections.deque([1.5], maxlen=4)),
        torch.nn.Linear(1, 1).state_dict(),
        argparse.Namespace(out=pathlib.Path("/a/b"), dtype=torch.bfloat16, items=float),
        types.SimpleNamespace(device=torch.device("cuda", 1), shape=torch.Size([2, 3])),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        *(datetime.date(2020, 1, 2), datetime.time(3), datetime.timedelta(1.5), type(None)),
        *(decimal.Decimal("1.5"), fractions.Fraction(1, 3), uuid.UUID(int=7), random.Random(1)),
        *(np.float32(1.5), np.bool_(True), np.str_("ab"), np.str_(""), np.datetime64("2020-01")),
        *(np.float16, np.dtype(">i4"), np.zeros((0, 2)), np.array(3), np.array(["a", "bc"])),
        *(np.arange(6.0).reshape(2, 3).T, np.array([None, [1]], object), np.zeros(2, fields)),
        *(
            np.array([1], "m8[10ms]"),
            np.random.RandomState(1),
            np.random.RandomState(1).get_state(),
        ),
        *(np.random.default_rng(1), np.random.Philox(1), np.random.SeedSequence(1)),
        *(torch.Generator().manual_seed(1), torch.arange(6).view(2, 3).T[1:], torch.empty(0, 2)),
        *(torch.ones(1).expand(4), torch.nn.Parameter(torch.ones(2)), torch.eye(2).to_sparse()),
        *(torch.ones(2).to(torch.float8_e4m3fn), tagged, torch.strided, torch.__version__),
    ]


def of_own_classes(step):
    """Values that load only into a state which has their classes, as that of step 0 does."""
    best = Best(0.5, Phase.DECAY) if step else None
    return [
        Config(rate=step, kind=Config.Kind(1 + 2 * step), best=best),
        Position(step, 2 * step),
        Slotted(step).advance,
        (Table(step=step),),
    ]


def saved(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getvalue()


def same(one, other):
    return type(one) is type(other) and identify("", one) == identify("", other)
