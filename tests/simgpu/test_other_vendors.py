"""A GPU with no CUDA driver, as AMD's are, and with addresses whose top bit is set, as Intel's."""

import multiprocessing

import pytest
import torch

import spaces
from tests.data import arange
from tests.gpu.kernels import slow_kernel
from tests.ranks import Job

pytestmark = pytest.mark.simgpu


@pytest.fixture(scope="module")
def pair(module_lab):
    with pytest.MonkeyPatch.context() as patch:
        # The simulator reads this as torch is imported.
        patch.setenv("SIMGPU_OTHER_VENDOR", "1")
        job = Job(module_lab.process(multiprocessing.get_context("spawn")) for _ in range(2))
    module_lab.open(job)
    assert job.run(lambda me: torch.ones(1, device="cuda").data_ptr() >> 63) == [1, 1]
    return job


def _tied_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)).cuda()
    model[1].weight = model[0].weight
    return model


def _is_the_source(model):
    return all(map(torch.equal, model.parameters(), _tied_model(0).parameters()))


def test_a_model_is_pulled_snapshotted_saved_and_loaded(pair, tmp_path):
    def publish(me):
        me.space.register_module(model := _tied_model(0), "live.")
        me.space.snapshot(model, "host.")
        me.space.snapshot(model, "device.", device="cuda")

    def pull(me, prefix):
        report = me.space.pull(model := _tied_model(1), prefix)
        return _is_the_source(model), *report.bytes_by_route

    def save_and_load(me):
        spaces.save_async(_tied_model(0), tmp_path, me.space).result()
        spaces.load(model := _tied_model(1), tmp_path)
        return _is_the_source(model)

    pair[0].run(publish)
    assert (
        pair.run(pull, "live.") == pair.run(pull, "device.") == [(True, "local"), (True, "stream")]
    )
    assert pair[1].run(pull, "host.") == (True, "mapped")
    assert pair.run(save_and_load) == [True, True]


def test_slices_are_read_and_a_copy_onto_its_own_source_is_refused(pair):
    def publish(me):
        me.space.register("x", x := arange(50, 3000).cuda())
        with pytest.raises(spaces.LayoutError, match="its own source"):
            me.space.get_tensor("x")[:-1].local_copy(out=x[1:])

    def read(me):
        return me.space.get_tensor("x")[::2, 5:900:3].local_copy(device="cuda").cpu()

    pair[0].run(publish)
    for copy in pair.run(read):
        assert torch.equal(copy, arange(50, 3000)[::2, 5:900:3])


def test_an_update_follows_the_kernels_on_any_stream(pair):
    def update(me):
        me.space.register("y", y := torch.zeros(4, device="cuda"))
        with me.space.update(), torch.cuda.stream(torch.cuda.Stream()):
            slow_kernel()
            y.fill_(1)

    pair[0].run(update)
    assert pair[1].run(lambda me: me.space.get_tensor("y").local_copy().tolist()) == [1] * 4
