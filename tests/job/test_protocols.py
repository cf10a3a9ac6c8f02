"""A peer of another protocol gets one clear error, whichever side it is on."""

import pytest
import torch.distributed as dist

import spaces
from spaces.job import rendezvous
from spaces_core import limits

MESSAGE = r"One side speaks protocol \d and the other protocol \d. Install the same release"


def speak_another_protocol(me):
    limits.PROTOCOL = rendezvous.PROTOCOL = limits.PROTOCOL - 1


@pytest.mark.parametrize("odd_one", ["holder", "reader"])
def test_connecting(lab, odd_one):
    def connect(me, address, token):
        with pytest.raises(spaces.ProtocolError, match=MESSAGE):
            spaces.connect(address, token, timeout=600)

    (holder,), reader = lab.job(1), lab.process()
    (holder if odd_one == "holder" else reader).run(speak_another_protocol)
    reader.run(connect, *holder.run(lambda me: (me.space.address, me.space.token)))


@pytest.mark.parametrize("odd_one", [0, 1])
def test_joining(lab, tmp_path, odd_one):
    def join(me, rank, path):
        with pytest.raises(spaces.ProtocolError, match=MESSAGE):
            spaces.Spaces(store=dist.FileStore(path, -1), rank=rank, world_size=2, timeout=600)

    ranks = [lab.process(), lab.process()]
    ranks[odd_one].run(speak_another_protocol)
    for rank, process in enumerate(ranks):
        process.start(join, rank, str(tmp_path / "store"))
    for process in ranks:
        process.result()
