"""The ranks that share a sharded state load it from a running space at one version."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import spaces
from spaces_core.faults import inject


def _publish(space, version):
    state = {"model": {"weight": torch.full((4, 1), float(version))}, "step": version}
    space.snapshot(state, version=version)


def _prepare(me, address, token, with_step):
    model = nn.Linear(1, 4, bias=False)
    fully_shard(model, mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"))
    me.state = {"model": model} | ({"step": None} if with_step else {})
    me.reader = spaces.connect(address, token, timeout=20)


def _load(me, path=None, **options):
    """With a `path`, it notes in that store that it waits for the other rank."""
    with inject("group.waiting", lambda *_: path and dist.FileStore(path, -1).set("waits", "")):
        spaces.load(me.state, me.reader, **options)
    return me.state["model"].weight.to_local().unique().tolist(), me.state.get("step")


@pytest.mark.parametrize("with_step", [False, True], ids=["as a pull", "planned"])
def test_a_rank_that_comes_early_gets_the_version_of_one_that_comes_late(lab, space, with_step):
    _publish(space, 1)
    early, late = ranks = lab.group(2)
    ranks.run(_prepare, space.address, space.token, with_step)
    assert early.run(lambda me: _load(me, group=False))[0] == [1]
    events = dist.FileStore(path := lab.store_path(), -1)
    early.start(_load, path)
    events.wait(["waits"])
    _publish(space, 2)
    assert late.run(_load) == early.result() == ([2], 2 if with_step else None)

    late.run(lambda me: me.state.update(absent=torch.zeros(1)))
    early.start(_load)
    with pytest.raises(spaces.TensorNotFoundError, match="'absent'"):
        late.run(_load)
    with pytest.raises(spaces.SpacesError, match="'absent'"):
        early.result()
    ranks.run(lambda me: me.reader.close())


def test_a_load_from_files_refuses_a_group(tmp_path):
    with pytest.raises(TypeError, match="from a Reader"):
        spaces.load({}, tmp_path, group=(dist.HashStore(), 0, 1))
