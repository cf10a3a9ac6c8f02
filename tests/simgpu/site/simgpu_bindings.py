"""The parts of `torch._C` that only a CUDA build has, so that torch's own `torch.cuda` can run."""

import ctypes
import importlib
import os
from types import SimpleNamespace

import torch

_GPU = "cuda:0"
# The number of c10::DeviceType::CUDA.
_CUDA_TYPE = 1
_CYCLES_PER_SECOND = 2e9
_CAPTURE_MODES = {"global": 0, "thread_local": 1, "relaxed": 2}

_driver = ctypes.CDLL("libcuda.so.1")
_forked_after_init = False


def _call(name, *arguments):
    """A driver call. It lets go of the GIL, which `torch.Stream`'s methods do not."""
    torch.ops.simgpu.bind_context()
    code = getattr(_driver, name)(*arguments)
    if code:
        text = ctypes.c_char_p()
        _driver.cuGetErrorName(code, ctypes.byref(text))
        raise torch.AcceleratorError(f"CUDA error: {text.value.decode()}")


class _Stream(torch.Stream):
    def __new__(cls, priority=0, stream_ptr=None, **ids):
        if stream_ptr is not None:
            ids = {"stream_id": stream_ptr, "device_index": 0, "device_type": _CUDA_TYPE}
        if ids:
            return super().__new__(cls, **ids)
        return super().__new__(cls, _GPU, priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    @staticmethod
    def priority_range():
        return 0, -3

    def synchronize(self):
        _call("cuStreamSynchronize", ctypes.c_void_p(self.stream_id))


class _Event(torch.Event):
    def __new__(cls, **options):
        return super().__new__(cls, _GPU)

    @property
    def cuda_event(self):
        return self.event_id


class _Graph:
    def __new__(cls, keep_graph=False):
        return super().__new__(cls)

    def reset(self):
        self._executable = None

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if getattr(self, "_executable", None):
            raise RuntimeError("The graph is captured already. Reset it first.")
        self._stream = torch.cuda.current_stream()
        _call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_MODES[capture_error_mode])

    def capture_end(self):
        graph, self._executable = ctypes.c_void_p(), ctypes.c_void_p()
        _call("cuStreamEndCapture", self._stream, ctypes.byref(graph))
        _call("cuGraphInstantiateWithFlags", ctypes.byref(self._executable), graph, 0)

    def replay(self):
        _call("cuGraphLaunch", self._executable, torch.cuda.current_stream())


def _initialize():
    def forked():
        global _forked_after_init
        _forked_after_init = True

    os.register_at_fork(after_in_child=forked)
    _driver.cuInit(0)
    torch.cuda.default_generators = (torch.ops.simgpu.default_generator(),)
    torch.cuda._get_device_properties = _properties


def _memory_info(device):
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    _call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    return free.value, total.value


def _properties(device):
    total = _memory_info(device)[1]
    return SimpleNamespace(name="Simulated GPU", major=9, minor=0, total_memory=total)


def _exchange_device(index):
    if index > 0:
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return index


def _set_device(index):
    _exchange_device(index)
    torch.cuda._lazy_init()
    torch.ops.simgpu.bind_context()


def _current_stream(device):
    return torch._C._accelerator_getStream(0).stream_id, 0, _CUDA_TYPE


def _has_primary_context(index):
    flags, active = ctypes.c_uint(), ctypes.c_int()
    _driver.cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def _is_capturing():
    return _has_primary_context(0) and torch._C._accelerator_getStream(0).is_capturing()


def _resize_storage(storage, nbytes):
    """FSDP frees its unsharded parameters in this way."""
    if storage.device.type != "cuda":
        return torch._C.StorageBase.resize_(storage, nbytes)
    whole = torch.empty(0, dtype=torch.uint8, device=_GPU).set_(storage)
    torch.ops.simgpu.resize_storage(whole, nbytes)
    return storage


def _new_storage(cls, *arguments, **options):
    """`deepcopy` and `torch.load` make storages on the device."""
    if torch.device(options.get("device") or "cpu").type != "cuda":
        return torch._C.StorageBase.__new__(cls, *arguments, **options)
    return torch.empty(arguments or 0, dtype=torch.uint8, device=_GPU).untyped_storage()


def install():
    """Call this after `torch._C` has been imported, and before `torch.cuda` is."""
    native = torch._C
    vars(native).update(
        _has_cuda=True,
        _CudaStreamBase=_Stream,
        _CudaEventBase=_Event,
        _CUDAGraph=_Graph,
        _cudart=SimpleNamespace(cudaMemGetInfo=_memory_info),
        _cuda_init=_initialize,
        _cuda_isInBadFork=lambda: _forked_after_init,
        _cuda_hasPrimaryContext=_has_primary_context,
        _cuda_getArchFlags=lambda: None,
        _cuda_getDeviceCount=lambda: 1,
        _cuda_getDevice=lambda: 0,
        _cuda_setDevice=_set_device,
        _cuda_exchangeDevice=_exchange_device,
        _cuda_maybeExchangeDevice=lambda index: _exchange_device(index),
        _cuda_getCurrentStream=_current_stream,
        _cuda_getDefaultStream=lambda device: (0, 0, _CUDA_TYPE),
        _cuda_getCurrentRawStream=lambda device: _current_stream(device)[0],
        _cuda_setStream=lambda **ids: native._accelerator_setStream(torch.Stream(**ids)),
        _cuda_synchronize=lambda: _call("cuCtxSynchronize"),
        _cuda_sleep=lambda cycles: torch.ops.simgpu.keep_busy(cycles / _CYCLES_PER_SECOND),
        _cuda_isCurrentStreamCapturing=_is_capturing,
        _graph_pool_handle=lambda: (0, 0),
        _cuda_emptyCache=lambda: native._accelerator_emptyCache(),
        _host_emptyCache=lambda: None,
        _cuda_memoryStats=lambda device: native._accelerator_getDeviceStats(device),
        _cuda_resetPeakMemoryStats=lambda device: native._accelerator_resetPeakStats(device),
    )
    torch.UntypedStorage.resize_ = _resize_storage
    torch.UntypedStorage.__new__ = _new_storage
    # Without this, the library takes the device for another vendor's, which has no CUDA driver.
    if not os.environ.get("SIMGPU_OTHER_VENDOR"):
        importlib.import_module("torch.version").cuda = "13.0"
