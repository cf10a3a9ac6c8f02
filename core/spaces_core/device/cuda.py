"""Every call into the CUDA driver, for what torch does not offer. Names are those of cuda.h.

Only `allocation_id`, `record_context` and `relax_capture` may run on any thread. The others need
the context that `adopt_thread` makes current.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache

from spaces_core.errors import DeviceError

_STREAM_NON_BLOCKING = 1
_CAPTURE_MODE_RELAXED = 2
_ATTRIBUTE_BUFFER_ID = 7
_IPC_LAZY_ENABLE_PEER_ACCESS = 1
_REGISTER_PORTABLE, _REGISTER_READ_ONLY = 1, 8
_MEMORY_TYPE_HOST, _MEMORY_TYPE_DEVICE = 1, 2
# The longest distance between the rows of one copy.
MAX_PITCH = 2**31 - 1


class _IpcMemHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


class _CopyEnd(ctypes.Structure):
    _fields_ = (
        ("x_in_bytes", c_size_t),
        ("y", c_size_t),
        ("memory_type", c_int),
        ("host", c_void_p),
        ("device", c_uint64),
        ("array", c_void_p),
        ("pitch", c_size_t),
    )


class _Memcpy2D(ctypes.Structure):
    """CUDA_MEMCPY2D, whose `src` and `dst` fields are laid out alike."""

    _fields_ = (("src", _CopyEnd), ("dst", _CopyEnd), ("width", c_size_t), ("height", c_size_t))


# The header's macros give some of these their suffix. A CUdeviceptr has 64 bits.
_ARGUMENTS: dict[str, tuple[type, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxRecordEvent": (c_void_p, c_void_p),
    "cuCtxGetStreamPriorityRange": (POINTER(c_int), POINTER(c_int)),
    "cuStreamCreateWithPriority": (POINTER(c_void_p), c_uint, c_int),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpy2DAsync_v2": (POINTER(_Memcpy2D), c_void_p),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuPointerGetAttribute": (c_void_p, c_int, c_uint64),
    "cuMemGetAddressRange_v2": (POINTER(c_uint64), POINTER(c_size_t), c_uint64),
    "cuIpcGetMemHandle": (POINTER(_IpcMemHandle), c_uint64),
    "cuIpcOpenMemHandle_v2": (POINTER(c_uint64), _IpcMemHandle, c_uint),
    "cuIpcCloseMemHandle": (c_uint64,),
}


class DriverError(DeviceError):
    """The driver has refused a call."""


@cache
def _driver() -> ctypes.CDLL:
    """The driver library, which torch has initialised by the time any tensor is on a GPU."""
    driver = ctypes.CDLL("libcuda.so.1")
    for name, arguments in _ARGUMENTS.items():
        if hasattr(driver, name):
            getattr(driver, name).argtypes = arguments
    return driver


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        _driver().cuGetErrorName(code, byref(text := c_char_p()))
        raise DriverError(f"{name} gave {text.value.decode() if text.value else code}")


@cache
def _context(index: int) -> c_void_p:
    """The primary context, which is the one that torch uses."""
    _call("cuDeviceGet", byref(device := c_int()), index)
    _call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), device)
    return context


def adopt_thread(index: int) -> None:
    """Make a device's context current on this thread, which must belong to the library."""
    _call("cuCtxSetCurrent", _context(index))
    relax_capture()


def relax_capture(mode: int = _CAPTURE_MODE_RELAXED) -> int:
    """Keep this thread from breaking another thread's graph capture. Returns the previous mode."""
    _call("cuThreadExchangeStreamCaptureMode", byref(exchanged := c_int(mode)))
    return exchanged.value


def can_record_context() -> bool:
    """Whether the driver has `record_context`, which came with CUDA 12.5."""
    return hasattr(_driver(), "cuCtxRecordEvent")


def record_context(index: int, event: int) -> None:
    """Have an event follow the work on all of a device's streams."""
    _call("cuCtxRecordEvent", _context(index), event)


def new_stream() -> int:
    """Make a private stream. torch's streams come from a pool that NCCL and FSDP also draw from."""
    _call("cuCtxGetStreamPriorityRange", byref(c_int()), byref(highest := c_int()))
    _call("cuStreamCreateWithPriority", byref(stream := c_void_p()), _STREAM_NON_BLOCKING, highest)
    return stream.value or 0


def allocate(nbytes: int) -> int:
    """Allocate device memory that CUDA IPC can share, whichever allocator torch uses."""
    _call("cuMemAlloc_v2", byref(address := c_uint64()), nbytes)
    return address.value


def free(address: int) -> None:
    _call("cuMemFree_v2", address)


def copy_rows(target: int, source: int, pitch: int, width: int, height: int, stream: int) -> None:
    """Queue a copy of rows that are `pitch` bytes apart on the device, packed into host memory."""
    copy = _Memcpy2D(
        _CopyEnd(memory_type=_MEMORY_TYPE_DEVICE, device=source, pitch=pitch),
        _CopyEnd(memory_type=_MEMORY_TYPE_HOST, host=target, pitch=width),
        width,
        height,
    )
    _call("cuMemcpy2DAsync_v2", byref(copy), stream)


def page_lock(address: int, nbytes: int, *, read_only: bool) -> None:
    """Page-lock host memory, for all devices."""
    flags = _REGISTER_PORTABLE | (_REGISTER_READ_ONLY if read_only else 0)
    _call("cuMemHostRegister_v2", address, nbytes, flags)


def page_unlock(address: int) -> None:
    _call("cuMemHostUnregister", address)


def allocation_id(address: int) -> int:
    """The id of the allocation that contains an address. The driver never uses an id twice."""
    _call("cuPointerGetAttribute", byref(found := c_uint64()), _ATTRIBUTE_BUFFER_ID, address)
    return found.value


def export(address: int) -> tuple[int, int, bytes]:
    """The start, the size and the IPC handle of the allocation around an address."""
    _call("cuMemGetAddressRange_v2", byref(start := c_uint64()), byref(size := c_size_t()), address)
    _call("cuIpcGetMemHandle", byref(handle := _IpcMemHandle()), start)
    return start.value, size.value, bytes(handle)


def open_handle(handle: bytes) -> int:
    """Map another process's allocation. It may be on any device that this one can reach."""
    opened, address = _IpcMemHandle.from_buffer_copy(handle), c_uint64()
    _call("cuIpcOpenMemHandle_v2", byref(address), opened, _IPC_LAZY_ENABLE_PEER_ACCESS)
    return address.value


def close_handle(address: int) -> None:
    _call("cuIpcCloseMemHandle", address)
