"""The simulated GPU computes what the CPU does, and fails the programs that CUDA may fail."""

import copy
import ctypes
import os
import threading

import pytest
import torch

from spaces_core.device import cuda
from spaces_core.host import memory
from tests.gpu.kernels import Stall

pytestmark = pytest.mark.simgpu

GPU = torch.device("cuda", 0)
MIB = 1 << 20


def _in_context(test):
    """For `Process.run`: calls `test()` on a thread that has the GPU's context."""
    return lambda me, *arguments: (torch.cuda.set_device(0), test(*arguments))[1]


def _ones(count=4):
    ones = torch.ones(count, device="cuda")
    torch.cuda.synchronize()
    return ones


def _faults(action):
    with pytest.raises(RuntimeError, match="ILLEGAL_ADDRESS"):
        action()
        torch.cuda.synchronize()


@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
def test_training_gives_the_values_that_it_gives_on_the_cpu(lab, options):
    def train(me, device):
        torch.manual_seed(0)
        layers = (
            torch.nn.Embedding(9, 8),
            torch.nn.LayerNorm(8),
            torch.nn.GELU(),
            torch.nn.Linear(8, 9),
        )
        model, tokens = torch.nn.Sequential(*layers).to(device), torch.arange(9, device=device)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(5):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(tokens), tokens).backward()
            optimizer.step()
        return copy.deepcopy(model).cpu().state_dict()

    process = lab.process()
    torch.testing.assert_close(process.run(train, "cuda"), process.run(train, "cpu"))


def test_the_device_has_a_generator_of_its_own(lab):
    def draw(me):
        on_host, on_device = torch.get_rng_state(), torch.cuda.get_rng_state()
        first = torch.nn.functional.dropout(torch.rand(99, device="cuda"))
        torch.cuda.set_rng_state(on_device)
        second = torch.nn.functional.dropout(torch.rand(99, device="cuda"))
        return torch.equal(first, second), torch.equal(on_host, torch.get_rng_state())

    assert lab.process().run(draw) == (True, True)


def test_the_host_cannot_read_device_memory_and_a_kernel_cannot_read_the_hosts(lab):
    def run(me):
        write, ones = ctypes.CDLL(None).write, _ones()
        assert write(os.pipe()[1], ctypes.c_void_p(ones.data_ptr()), 4) == -1
        with pytest.raises(RuntimeError, match="same device"):
            ones.add_(torch.ones(4))

    lab.process().run(run)


def test_another_stream_sees_a_write_only_after_waiting_for_it(lab):
    def run(me):
        values, side = _ones(), torch.cuda.Stream()
        values.fill_(2)
        written = torch.cuda.current_stream().record_event()
        with torch.cuda.stream(side):
            early = values[0].item()
            side.wait_event(written)
            return early, values[0].item()

    assert lab.process().run(run) == (1, 2)


def test_pinned_memory_is_copied_late_and_pageable_memory_at_once(lab):
    def run(me):
        pinned, pageable = torch.zeros(4).pin_memory(), torch.zeros(4)
        copies = [host.to("cuda", non_blocking=True) for host in (pinned, pageable)]
        pinned += 1
        pageable += 1
        return [copy[0].item() for copy in copies]

    assert lab.process().run(run) == [1, 0]


def test_a_first_launch_waits_for_a_stream_that_is_busy(lab):
    def run(me):
        values = _ones()
        with torch.cuda.stream(torch.cuda.Stream()):
            stall = Stall()
        values.fill_(2)
        (first_launch := threading.Thread(target=values.neg_)).start()
        first_launch.join(0.2)
        waited = first_launch.is_alive()
        stall.release()
        first_launch.join()
        return waited, values[0].item()

    assert lab.process().run(run) == (True, -2)


def test_a_freed_tensor_loses_its_values(lab):
    def run(me):
        address = _ones().data_ptr()
        return memory.bytes_at(address, 4, GPU, int).tolist()

    assert lab.process().run(run) == [0xFF] * 4


@pytest.mark.parametrize("recorded", [False, True])
def test_a_tensor_must_outlast_its_use_on_another_stream(lab, recorded):
    def run(me):
        values, side = _ones(), torch.cuda.Stream()
        with torch.cuda.stream(side):
            doubled = values * 2
        if recorded:
            values.record_stream(side)
        del values
        if not recorded:
            return _faults(_ones)
        _ones().fill_(5)
        torch.cuda.synchronize()
        assert doubled[0].item() == 2
        return None

    lab.process().run(run)


def test_memory_cannot_be_used_after_its_free(lab):
    def run():
        values = memory.bytes_at(address := cuda.allocate(MIB), MIB, GPU, int)
        cuda.free(address)
        _faults(values.zero_)

    lab.process().run(_in_context(run))


@pytest.mark.parametrize("end", ["owner frees", "reader closes"])
def test_a_handle_opens_only_in_another_process_and_only_while_it_lasts(lab, end):
    def export():
        memory.bytes_at(address := cuda.allocate(MIB), MIB, GPU, int).fill_(7)
        torch.cuda.synchronize()
        handle = cuda.export(address)[2]
        with pytest.raises(cuda.DriverError, match="INVALID_CONTEXT"):
            cuda.open_handle(handle)
        return address, handle

    def queue_a_read(me, handle):
        torch.cuda.set_device(0)
        me.theirs = memory.bytes_at(cuda.open_handle(handle), MIB, GPU, int)
        assert me.theirs[:2].tolist() == [7, 7]
        me.late = me.theirs.clone()

    owner, reader = lab.process(), lab.process()
    address, handle = owner.run(_in_context(export))
    reader.run(queue_a_read, handle)
    if end == "owner frees":
        owner.run(lambda me: cuda.free(address))
    else:
        reader.run(lambda me: cuda.close_handle(me.theirs.data_ptr()))
    reader.run(lambda me: _faults(int))


def test_a_page_is_pinned_once_and_no_copy_crosses_the_edge_of_pinned_memory(lab):
    def run():
        pages = memory.host_pages(2 * MIB)
        cuda.page_lock(pages.data_ptr(), MIB, read_only=False)
        with pytest.raises(cuda.DriverError, match="ALREADY_REGISTERED"):
            cuda.page_lock(pages.data_ptr(), 2 * MIB, read_only=False)
        with pytest.raises(RuntimeError, match="INVALID_VALUE"):
            pages.cuda()
        unwritable = memory.host_pages(MIB, writable=False)
        with pytest.raises(cuda.DriverError, match="INVALID_VALUE"):
            cuda.page_lock(unwritable.data_ptr(), MIB, read_only=False)

    lab.process().run(_in_context(run))


def test_a_new_thread_has_no_context_and_a_forked_child_no_driver(lab):
    def allocate(errors):
        with pytest.raises(cuda.DriverError) as raised:
            cuda.allocate(MIB)
        errors.append(str(raised.value))

    def run():
        (thread := threading.Thread(target=allocate, args=(errors := [],))).start()
        thread.join()
        if not (pid := os.fork()):
            allocate(errors)
            os._exit("NOT_INITIALIZED" in errors[1] and not torch.cuda.is_initialized())
        return "INVALID_CONTEXT" in errors[0], os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    assert lab.process().run(_in_context(run)) == (True, 1)


@pytest.mark.parametrize(
    ("call", "relaxed", "breaks"),
    [("query", False, True), ("query", True, False), ("all streams", True, True)],
)
def test_another_threads_call_may_break_a_capture(lab, call, relaxed, breaks):
    def disturb(event):
        if relaxed:
            cuda.relax_capture()
        try:
            event.query() if call == "query" else cuda.record_context(0, event.cuda_event)
        except RuntimeError as error:
            assert "CAPTURE_UNSUPPORTED" in str(error)

    def run(me):
        event = torch.cuda.current_stream().record_event()
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                (thread := threading.Thread(target=disturb, args=(event,))).start()
                thread.join()
        except RuntimeError as error:
            return "CAPTURE_INVALIDATED" in str(error)
        return False

    assert lab.process().run(run) == breaks
