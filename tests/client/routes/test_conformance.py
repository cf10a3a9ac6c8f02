"""One suite, run over each route: what a read returns does not depend on how it travels."""

import asyncio
import gc
import itertools
import os
import threading
import time
from concurrent.futures import CancelledError
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import spaces
from spaces import IncompleteTensorError, LayoutError, SpacesError, TensorNotFoundError
from spaces.space import rank_of
from tests import strategies
from tests.client.routes import ROUTES, live
from tests.client.routes.steps import steps_of_at_most
from tests.data import arange, same_bits
from tests.events import after_each_step, reaching, short_gpu_steps
from tests.ranks import Here, Lab

_names = (f"t{number}" for number in itertools.count())


def made_on(device, make):
    """A tensor that is made there keeps the strides that `Tensor.to` would drop."""
    with torch.device(device):
        return make().to(device)


class Setup(NamedTuple):
    route: str
    # Of the sources and of the targets.
    device: str
    kind: str
    space: spaces.Spaces
    owners: list

    def publish(self, make):
        """Have an owner publish what `make` returns, and keep it as `me.tensor`."""
        name, device, kind = next(_names), self.device, self.kind

        def publish(me):
            me.tensor = made_on(device, make)
            if kind == "live":
                me.space.register(name, me.tensor)
                return
            # A rank exports only so many snapshots.
            if hasattr(me, "last"):
                me.space.unregister(me.last)
            me.space.snapshot({name: me.tensor})
            me.last = name

        self.owners[0].run(publish)
        return self.space.get_tensor(name)

    def read(self, view, **options):
        return view.local_copy(device=self.device, **options).cpu()

    def scatter(self, whole, pieces):
        """`pieces` are (owner, offset, length)."""
        name = next(_names)
        for owner, offset, length in pieces:
            part = whole[tuple(slice(a, a + n) for a, n in zip(offset, length))].clone()
            self.owners[owner % len(self.owners)].run(
                lambda me, part, device, *args: me.space.register_shard(*args, part.to(device)),
                *(part, self.device, name, whole.shape, offset, length),
            )
        return self.space.get_tensor(name)

    def moved(self):
        return sum(self.space.stats().get(self.route, {}).values())


def _case(values, marks=()):
    return pytest.param(values, marks=marks, id="-".join(values))


LIVE = [_case(case.values, case.marks) for case in live(ROUTES, "live")]
live_only = pytest.mark.parametrize("on", LIVE, indirect=True)


@pytest.fixture(scope="module", params=[*LIVE, _case(("mapped", "cpu", "snapshot"))])
def on(request):
    lab, (route, device, kind) = Lab(), request.param
    with pytest.MonkeyPatch.context() as patch:
        # These processes start before any one test's environment is set.
        patch.setenv("SPACES_CUDA_IPC", "1")
        if route == "local":
            space, _ = lab.space(1, timeout=30)
            owners = [Here(space=space)]
        else:
            space, owners = lab.space(3, routes=[route], timeout=30)
    yield Setup(route, device, kind, space, owners)
    assert set(space.stats()) <= {route}
    lab.close()


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (5, 7), (2, 3, 4, 5)])
def test_shape_and_values_survive(on, shape):
    view = on.publish(lambda: arange(*shape) + 1)
    assert (view.shape, view.dtype) == (shape, torch.float32)
    assert same_bits(on.read(view), arange(*shape) + 1)


def test_an_empty_view_is_wholly_local(on):
    assert on.publish(lambda: arange(0, 3)).locality() == 1.0
    assert on.publish(lambda: arange(4))[2:2].locality() == 1.0


DTYPES = (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e5m2"
)


@pytest.mark.parametrize("name", DTYPES.split())
def test_every_bit_pattern_survives(on, name):
    def make():
        dtype, generator = getattr(torch, name), torch.Generator().manual_seed(0)
        raw = torch.randint(
            2 if name == "bool" else 256,
            (70, 96 * dtype.itemsize),
            generator=generator,
            device="cpu",
        )
        if name != "bool":
            raw[0] = 255  # NaN, with a payload, in every floating type
        return raw.to(torch.uint8).view(dtype)

    view, expected = on.publish(make), make()
    assert same_bits(on.read(view), expected)
    assert same_bits(on.read(view[::3, 1::2]), expected[::3, 1::2])
    as_bytes = expected.view(torch.uint8).view(70, 96, -1)
    assert torch.equal(on.read(view.T).view(torch.uint8).view(96, 70, -1), as_bytes.transpose(0, 1))


SOURCES = {
    "transposed": lambda: arange(300, 700).T,
    "expanded rows": lambda: arange(1, 900).expand(5, 900),
    "expanded columns": lambda: arange(5, 1).expand(5, 900),
    "channels last": lambda: arange(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "storage offset": lambda: arange(9, 1000)[3:, 7:900],
    "overlapping windows": lambda: arange(50).unfold(0, 8, 3),
    "long gaps": lambda: arange(3000, 1100)[:, 5:7],
    "requires grad": lambda: arange(3, 4).requires_grad_(),
    "has a graph": lambda: arange(3, 4).requires_grad_() * 2,
    "parameter": lambda: torch.nn.Parameter(arange(3, 4)),
    "inference": lambda: torch.inference_mode()(arange)(3, 4),
    "conjugate": lambda: torch.tensor([1 + 2j, 3 + 4j]).conj(),
    "negative": lambda: torch.tensor([1 + 2j, 3 + 4j]).conj().imag,
    "from numpy": lambda: torch.from_numpy(np.arange(12, dtype=np.float32).reshape(3, 4)),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_any_strided_source_gives_its_logical_values(on, kind):
    view, expected = on.publish(SOURCES[kind]), SOURCES[kind]()
    assert same_bits(on.read(view), expected)
    assert same_bits(on.read(view[1:]), expected[1:])
    assert not on.read(view).requires_grad


OUTS = {
    "transposed": lambda: torch.zeros(2, 4).T,
    "strided": lambda: torch.zeros(9, 9)[1::2, 3:7:2],
    "parameter": lambda: torch.nn.Parameter(torch.zeros(4, 2)),
    "inference": lambda: torch.inference_mode()(torch.zeros)(2, 4).T,
    "negative": lambda: torch.zeros(4, 2, dtype=torch.complex64).conj().imag,
}


@pytest.mark.parametrize("kind", OUTS)
def test_columns_land_in_any_out(on, kind):
    view = on.publish(lambda: arange(4, 6))[:, 1:3]
    for read in (view.local_copy, lambda out: view.to_local_async(out).result()):
        out = made_on(on.device, OUTS[kind])
        assert read(out) is out
        assert torch.equal(out.cpu(), arange(4, 6)[:, 1:3])


def test_nothing_is_written_around_out(on):
    frame = torch.full((600, 900), -1.0, device=on.device)
    on.publish(lambda: arange(500, 800)).local_copy(out=frame[50:550, 60:860])
    assert torch.equal(frame[50:550, 60:860].cpu(), arange(500, 800))
    assert (frame == -1).sum() == 600 * 900 - 500 * 800


def test_dtype_converts_as_torch_does(on):
    # A GPU divides by multiplying with the reciprocal, which is exact only for a power of two.
    view, expected = on.publish(lambda: arange(900, 900) / 8), arange(900, 900) / 8
    assert same_bits(on.read(view, dtype=torch.bfloat16), expected.bfloat16())
    out = torch.empty(900, 900, dtype=torch.float64, device=on.device)
    assert same_bits(view.local_copy(out, dtype=torch.float64).cpu(), expected.double())


@live_only
def test_a_copy_never_aliases_the_owner_and_a_read_sees_the_current_values(on):
    view = on.publish(lambda: arange(4))
    first = view.local_copy(device=on.device)
    on.owners[0].run(lambda me: me.tensor.add_(10).tolist())
    assert first.tolist() == [0, 1, 2, 3]
    first.zero_()
    assert on.read(view).tolist() == [10, 11, 12, 13]


@live_only
def test_uneven_columns(on):
    whole = arange(2, 14)
    columns = [(0, 2), (2, 3), (5, 4), (9, 5)]
    view = on.scatter(whole, [(i, (0, at), (2, n)) for i, (at, n) in enumerate(columns)])
    assert torch.equal(on.read(view), whole)


@pytest.mark.slow
@live_only
@settings(max_examples=60)
@given(st.data())
def test_random_layouts_and_slices_match_torch(on, data):
    whole = arange(*data.draw(strategies.shapes))
    name = next(_names)
    for register in data.draw(strategies.layouts(whole, on.device)):
        owner = data.draw(st.sampled_from(on.owners))
        owner.run(lambda me, register: register(me.space, name), register)
    view, expected = on.space.get_tensor(name), whole
    for _ in range(data.draw(st.integers(0, 2))):
        key = data.draw(strategies.keys(expected.shape))
        view, expected = view[key], expected[key]
    out = data.draw(strategies.laid_out(torch.full_like(expected, -1, device=on.device)))
    before = on.moved()
    assert torch.equal(view.local_copy(out).cpu(), expected)
    assert on.moved() - before == expected.nbytes


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["rows", "columns"])
def test_large_strided_reads_match_torch(on, order):
    """Big enough for several lanes, steps and staging blocks."""

    def make():
        return arange(1500, 2100, dtype=torch.int32).permute(order)

    @settings(max_examples=13)
    @given(st.data())
    def check(data):
        key = tuple(
            slice(
                data.draw(st.integers(0, 700)),
                data.draw(st.integers(701, size)),
                data.draw(st.sampled_from([1, 1, 2, 5])),
            )
            for size in whole.shape
        )
        out = data.draw(strategies.laid_out(torch.zeros_like(whole[key], device=on.device)))
        assert torch.equal(view[key].local_copy(out).cpu(), whole[key])

    view, whole = on.publish(make), make()
    check()


def _pattern(nbytes):
    """No two of its 251-byte periods start alike within a page, and it is quick to make."""
    return torch.arange(251, dtype=torch.uint8).repeat(nbytes // 251 + 1)[:nbytes]


@pytest.mark.slow
@live_only
@pytest.mark.parametrize("nbytes", [(4 << 20) - 1, 4 << 20, (4 << 20) + 1, (2 << 30) + 1])
def test_sizes_at_the_limits_of_grpc_and_the_kernel(on, nbytes):
    view = on.publish(lambda: _pattern(nbytes))
    copy = on.read(view, timeout=100)
    on.owners[0].run(lambda me, name: (me.space.unregister(name), delattr(me, "tensor")), view.name)
    block = _pattern(251 << 16)
    assert all(torch.equal(part, block[: len(part)]) for part in copy.split(len(block)))
    assert len(copy) == nbytes


@live_only
def test_a_manifest_above_4_mib(on):
    prefix, device = "é" * 2000, on.device

    def register(me):
        for index in range(1200):
            me.space.register(f"{prefix}{index}", torch.tensor([index], device=device))

    on.owners[0].run(register)
    target = {str(index): torch.zeros(1, dtype=torch.int64, device=device) for index in range(1200)}
    on.space.pull(target, prefix)
    assert torch.cat(list(target.values())).tolist() == list(range(1200))
    on.owners[0].run(lambda me: [me.space.unregister(f"{prefix}{i}") for i in range(1200)])


@live_only
def test_pull_reads_many_tensors_as_one_batch(on):
    def make():
        return {f"w{index}": arange(index % 5, 40) + index for index in range(2500)}

    def register(me, device):
        for name, tensor in make().items():
            me.space.register(f"many.{name}", tensor.to(device))

    on.owners[-1].run(register, on.device)
    expected = make()
    for _ in range(2):
        target = {
            name: torch.zeros_like(tensor, device=on.device) for name, tensor in expected.items()
        }
        del target["w7"]
        report = on.space.pull(target, prefix="many.")
        assert all(torch.equal(target[name].cpu(), expected[name]) for name in target)
        assert report.bytes_by_route == {on.route: sum(t.nbytes for t in target.values())}
        assert (report.version, report.unused) == (0, ["many.w7"])
    on.owners[-1].run(lambda me: [me.space.unregister(f"many.{name}") for name in make()])


@live_only
def test_aliased_memory_reads_under_every_name(on):
    def register(me, device):
        buffer = arange(8).to(device)
        for name, tensor in {
            "a": buffer,
            "b": buffer,
            "low": buffer[:4],
            "high": buffer[4:],
        }.items():
            me.space.register(f"alias.{name}", tensor)

    on.owners[0].run(register, on.device)
    target = {
        "a": torch.empty(8, device=on.device),
        "b": torch.empty(8, device=on.device),
        "low": torch.empty(4, device=on.device),
        "high": torch.empty(4, device=on.device),
    }
    on.space.pull(target, "alias.")
    assert torch.equal(torch.cat(list(target.values())).cpu(), arange(8).repeat(3))


@live_only
def test_a_name_that_comes_back_with_another_shape(on):
    old = on.publish(lambda: arange(4))
    on.read(old)
    for size in (6, 5, 4000):

        def again(me, name=old.name, size=size, device=on.device):
            me.space.unregister(name)
            me.space.register(name, arange(size).to(device))

        on.owners[0].run(again)
        new = on.space.get_tensor(old.name)
        if size == 6:
            assert torch.equal(on.read(new), arange(6))
        elif size == 5:
            assert new.shape == (5,)
        else:
            on.space.pull(target := {old.name: torch.empty(size, device=on.device)})
            assert torch.equal(target[old.name].cpu(), arange(size))
        with pytest.raises(LayoutError, match="Get a new view"):
            on.read(old)


@live_only
def test_a_cached_plan_follows_a_replaced_piece(on):
    def replace(me, name, shift, device):
        me.space.register(name, arange(1000).to(device) + shift)

    view, out = on.publish(lambda: arange(1000)), torch.empty(1000, device=on.device)
    for step in range(3):
        assert torch.equal(view.local_copy(out).cpu(), arange(1000) + step)
        on.owners[0].run(replace, view.name, step + 1, on.device)


@live_only
def test_an_unregistered_name_is_not_read_and_its_memory_is_let_go(on):
    view = on.publish(lambda: arange(1000))
    on.read(view)

    def withdraw(me, name):
        from torch.multiprocessing.reductions import StorageWeakRef

        storage = StorageWeakRef(me.tensor.untyped_storage())
        del me.tensor
        me.space.unregister(name)
        # The thread that served the read may not have let go of it yet.
        deadline = time.monotonic() + 5
        while not storage.expired() and time.monotonic() < deadline:
            os.sched_yield()
        return storage.expired()

    gc.disable()
    try:
        assert on.owners[0].run(withdraw, view.name)
    finally:
        gc.enable()
    with pytest.raises(TensorNotFoundError):
        on.read(view, timeout=0.3)


@live_only
def test_the_owner_may_drop_its_reference(on):
    def allocate(me, device):
        me.tensor = [torch.zeros(100_000, device=device) for _ in range(9)]

    view = on.publish(lambda: arange(100_000))
    on.owners[0].run(lambda me: setattr(me, "tensor", None))
    on.owners[0].run(allocate, on.device)
    assert torch.equal(on.read(view), arange(100_000))


def _free(tensor):
    tensor.untyped_storage().resize_(0)


def _relocate(tensor):
    """`share_memory_` leaves a GPU's memory where it is."""
    if tensor.is_cuda:
        tensor.untyped_storage().resize_(2 * tensor.nbytes)
    else:
        tensor.share_memory_()


@live_only
@pytest.mark.parametrize("size", [16, 10_000_000])
@pytest.mark.parametrize("move", [_free, _relocate], ids=["free", "relocate"])
def test_memory_that_moved_outside_update_is_an_error(on, size, move):
    view = on.publish(lambda: arange(size))
    on.read(view)
    on.owners[0].run(lambda me: move(me.tensor))
    for read in (view, view[::2]):
        with pytest.raises(LayoutError, match="moved or freed"):
            on.read(read)
    on.owners[0].run(lambda me, name: me.space.unregister(name), view.name)


@live_only
@pytest.mark.parametrize("step", [1, 2])
@steps_of_at_most(1 << 20)
def test_memory_freed_between_a_readers_steps_gives_no_wrong_values(on, step):
    if on.route == "nixl":
        pytest.skip("UCX's emulation over TCP crashes an owner that frees memory under a read")
    expected = arange(10_000_000, dtype=torch.int32)[::step]
    for steps_before in range(3):
        view = on.publish(lambda: arange(10_000_000, dtype=torch.int32))[::step]
        steps = itertools.count()

        def free(attempt, steps=steps, steps_before=steps_before):
            if next(steps) == steps_before:
                on.owners[0].run(lambda me: _free(me.tensor))

        try:
            with after_each_step(free):
                assert torch.equal(on.read(view), expected)
            # Only a holder that sends the bytes can be done before the reader has its first ones.
            assert on.route in ("stream", "grpc")
        except LayoutError as error:
            assert "moved or freed" in str(error)
        assert on.owners[0].run(lambda me: me.tensor.untyped_storage().nbytes()) == 0
        on.owners[0].run(lambda me, name: me.space.unregister(name), view.name)


@pytest.mark.parametrize(
    "on", [c for c in LIVE if c.id.startswith(("stream", "grpc"))], indirect=True
)
@pytest.mark.parametrize("step", [1, 2])
def test_memory_freed_while_its_holder_sends_it_is_an_error(on, step):
    def free_after_the_first_bytes(me):
        def served(reader, nbytes):
            if nbytes:
                _free(me.tensor)

        me.patch = mock.patch.object(rank_of(me.space).store.usage, "served", served)
        me.patch.start()

    view = on.publish(lambda: arange(10_000_000, dtype=torch.int32))[::step]
    on.owners[0].run(free_after_the_first_bytes)
    try:
        with pytest.raises(LayoutError, match="moved or freed"):
            on.read(view)
    finally:
        on.owners[0].run(lambda me: me.patch.stop())
        on.owners[0].run(lambda me, name: me.space.unregister(name), view.name)


@live_only
def test_a_hole_is_an_error_but_the_rest_reads_at_once(on):
    view = on.scatter(arange(6, 2), [(0, (0, 0), (2, 2)), (1, (4, 0), (2, 2))])
    assert torch.equal(on.read(view[4:]), arange(6, 2)[4:])
    assert torch.equal(on.read(view[1::4]), arange(6, 2)[1::4])
    with pytest.raises(IncompleteTensorError, match=r"no holder for \[2:4, 0:2\] after 0.3 s"):
        on.read(view, timeout=0.3)


@live_only
async def test_an_awaited_read_waits_for_a_late_piece_without_blocking_the_loop(on):
    view = on.scatter(arange(4), [(0, (0,), (2,))])
    with reaching("directory.waiting"):
        transfer = view.to_local_async(device=on.device)
    await asyncio.wait([waiter := asyncio.ensure_future(transfer)], timeout=0)
    assert not transfer.done()
    on.owners[-1].run(
        lambda me, name, device: me.space.register_shard(name, 4, 2, 2, arange(4).to(device)[2:]),
        view.name,
        on.device,
    )
    assert torch.equal((await waiter).cpu(), arange(4))
    assert transfer.result() is await transfer


@live_only
async def test_cancelling_the_task_cancels_the_read(on):
    name, out = next(_names), torch.zeros(4, device=on.device)
    transfer = on.space.get_tensor(name).to_local_async(out)
    with pytest.raises(asyncio.TimeoutError):
        await asyncio.wait_for(transfer, 0.1)
    assert transfer.cancelled()
    on.owners[0].run(lambda me, device: me.space.register(name, arange(4).to(device)), on.device)
    await on.space.get_tensor(name).to_local_async(device=on.device)
    assert not out.any()


@live_only
@short_gpu_steps()
def test_nothing_is_written_once_cancel_has_returned(on):
    view, out = (
        on.publish(lambda: torch.ones(30_000_000)),
        torch.zeros(30_000_000, device=on.device),
    )
    for steps_before in range(3):
        steps = threading.Semaphore(0)
        with after_each_step(lambda _, steps=steps: steps.release()):
            transfer = view.to_local_async(out)
            for _ in range(steps_before):
                steps.acquire()
        if transfer.cancel():
            with pytest.raises(CancelledError):
                transfer.result()
        out.zero_()
        # Whatever was left running would have ended before a whole read that started later.
        assert view.local_copy(device=on.device).min() == 1 and out.max() == 0
    assert view.local_copy(out).min() == 1
    on.owners[0].run(lambda me, name: me.space.unregister(name), view.name)


def test_waiting_reads_do_not_hold_up_others(on):
    waiting = [on.space.get_tensor("never").to_local_async() for _ in range(50)]
    other = on.publish(lambda: arange(3)).to_local_async(device=on.device)
    assert torch.equal(other.result(20).cpu(), arange(3))
    assert all(transfer.cancel() for transfer in waiting)


def test_threads_share_a_view_while_other_names_come_and_go(on):
    view, failures = on.publish(lambda: arange(300, 1000)), []

    def read():
        for _ in range(20):
            if not torch.equal(on.read(view), arange(300, 1000)):
                failures.append("wrong")

    def churn(me, device):
        me.space.register("churn", arange(2).to(device))
        me.space.unregister("churn")

    threads = [threading.Thread(target=read) for _ in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        on.owners[0].run(churn, on.device)
    assert not failures


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (lambda: torch.empty(3, 4), r"shape \[3, 4\], but its source has \[4, 3\]"),
        (lambda: torch.empty(4, 3, dtype=torch.bfloat16), "bfloat16, but its source is float32"),
        (lambda: torch.empty(1, 3).expand(4, 3), "share memory"),
        (lambda: torch.empty(4, 3, device="meta"), "meta"),
        (lambda: torch.zeros(4, 3).to_sparse(), "sparse"),
        (lambda: [[0.0] * 3] * 4, "must be a torch.Tensor"),
    ],
)
def test_a_wrong_out_is_refused_and_the_space_stays_usable(on, out, message):
    view = on.publish(lambda: arange(4, 3))
    with pytest.raises(SpacesError, match=message):
        view.local_copy(out())
    with pytest.raises(SpacesError, match=message):
        view.to_local_async(out()).result()
    assert torch.equal(on.read(view), arange(4, 3))
