"""A custom ONNX Runtime operator that records a timestamp and its node's id.

It needs no compiler: it is a table of ctypes callbacks, registered through the C library that the
runtime's wheel ships.
"""

import ctypes
import functools
import time
from pathlib import Path
from typing import Any, Literal

import onnxruntime as ort

DOMAIN = b"onnxprof"
# A muted operator still runs, but does not call into Python. "with_cpu" fills `cpu_stamps` too.
Mode = Literal["plain", "muted", "with_cpu"]
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
# Positions in the C API's table and in OrtCustomOp. Both only ever grow, so these are stable.
_CREATE_DOMAIN, _ADD_OPERATOR, _ADD_DOMAIN, _INT_ATTRIBUTE, _HAS_ENTRY = 26, 27, 28, 86, 237
_COMPUTE = 8
_API_VERSION, _OPERATOR_VERSION = 16, 8

# Each clock that runs adds two items: the time in nanoseconds, and its number.
stamps: list[int] = []
# On request, it also adds the calling thread's processor time here, which costs a system call.
cpu_stamps: list[int] = []


def _tick(number: int, note: Any = stamps.append, now: Any = time.perf_counter_ns) -> None:
    note(now())
    note(number)


def _tick_with_cpu(number: int) -> None:
    _tick(number)
    cpu_stamps.append(time.thread_time_ns())


def _call(api: int, position: int, *arguments: Any) -> None:
    function = ctypes.cast(api, ctypes.POINTER(_POINTER))[position]
    if ctypes.CFUNCTYPE(_POINTER)(function)(*arguments):
        raise RuntimeError(f"function {position} of the runtime's C API failed")


def _create_kernel(operator: int, api: int, info: int) -> int:
    """Return the node's `number` attribute as the kernel handle, which `_tick` later receives."""
    number = ctypes.c_int64()
    _call(api, _INT_ATTRIBUTE, _POINTER(info), b"number", ctypes.byref(number))
    return number.value


class ClockOperator:
    """An `OrtCustomOp` that notes the time. It has one input of any type and no output."""

    def __init__(self, name: bytes) -> None:
        self._name = ctypes.create_string_buffer(name)
        function = ctypes.CFUNCTYPE
        zero = function(ctypes.c_int)(lambda: 0)
        self._callbacks = [
            function(_POINTER, _POINTER, _POINTER, _POINTER)(_create_kernel),
            function(_POINTER)(lambda: ctypes.addressof(self._name)),
            function(_POINTER)(lambda: None),  # It runs on the CPU.
            zero,  # Its input has any type.
            function(_SIZE)(lambda: 1),
            zero,
            function(_SIZE)(lambda: 0),
            function(None, _POINTER)(_tick),
            function(None)(lambda: None),  # There is nothing to destroy.
            zero,  # Its input is required.
            zero,
        ]
        addresses = [ctypes.cast(callback, _POINTER).value for callback in self._callbacks]
        self.table = (_POINTER * 64)(_OPERATOR_VERSION, *addresses)
        # A muted clock can call any native function that ignores its arguments.
        no_op = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, _POINTER).value
        self._with_cpu = function(None, _POINTER)(_tick_with_cpu)
        with_cpu = ctypes.cast(self._with_cpu, _POINTER).value
        self._computes = {"plain": self.table[_COMPUTE], "muted": no_op, "with_cpu": with_cpu}

    def set_mode(self, mode: Mode) -> None:
        self.table[_COMPUTE] = self._computes[mode]


# A Mark is a Clock that is never muted.
CLOCK, MARK = ClockOperator(b"Clock"), ClockOperator(b"Mark")


@functools.cache
def _domain() -> tuple[int, Any]:
    folder = Path(ort.__file__).parent / "capi"
    patterns = ("libonnxruntime.so*", "libonnxruntime.*dylib", "onnxruntime.dll")
    if not (libraries := [path for pattern in patterns for path in folder.glob(pattern)]):
        raise RuntimeError("this onnxruntime does not ship its C library")
    library = ctypes.CDLL(str(libraries[0]))
    library.OrtGetApiBase.restype = ctypes.POINTER(_POINTER)
    api = ctypes.CFUNCTYPE(_POINTER, ctypes.c_uint32)(library.OrtGetApiBase()[0])(_API_VERSION)
    _call(api, _CREATE_DOMAIN, DOMAIN, ctypes.byref(domain := _POINTER()))
    for operator in (CLOCK, MARK):
        _call(api, _ADD_OPERATOR, domain, operator.table)
    return api, domain


def register(options: Any) -> None:
    """Register the timestamp operators with a Python `SessionOptions`, through the C API.

    The Python object starts with a pointer to the OrtSessionOptions that it wraps. To check that
    pointer before writing through it, a config entry is set from Python and looked up from C.
    """
    api, domain = _domain()
    inner = _POINTER.from_address(id(options) + object.__basicsize__)
    options.add_session_config_entry("onnxprof.clocks", "1")
    _call(api, _HAS_ENTRY, inner, b"onnxprof.clocks", ctypes.byref(has_entry := ctypes.c_int()))
    if not has_entry.value:
        raise RuntimeError("this onnxruntime's SessionOptions cannot take the clock operator")
    _call(api, _ADD_DOMAIN, inner, domain)
