"""Writes the Python code that calls a session through an I/O binding, in a function `run(feed)`.

A CUDA graph needs that, because its buffers must never move, and so does pinned host memory.
"""

_START = """\
import numpy as np
binding, outputs = session.io_binding(), session.get_outputs()"""
_READ = "read_outputs = binding.copy_outputs_to_cpu"
# The runtime's Python API cannot allocate pinned memory, so that comes from NVIDIA's driver.
_READ_PINNED = """\
import ctypes, math, sys
driver = ctypes.CDLL('nvcuda.dll' if sys.platform == 'win32' else 'libcuda.so.1')
def check(status):
    if status:
        raise RuntimeError(f'A call for pinned memory failed with CUresult {status}.')
device, context = ctypes.c_int(), ctypes.c_void_p()
check(driver.cuDeviceGet(ctypes.byref(device), DEVICE_ID))
check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device))
def pinned(shape, dtype):  # An array in pinned memory. It is never freed, so refill and reuse it.
    address, size = ctypes.c_void_p(), math.prod(shape) * np.dtype(dtype).itemsize
    check(driver.cuCtxPushCurrent_v2(context))  # Make it current on this thread.
    status = driver.cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(size or 1), 1)
    check(driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p())) or status)
    return np.ndarray(shape, dtype, (ctypes.c_char * size).from_address(address.value))
buffers = [pinned([0], output.type.replace('(float)', '(float32)')[7:-1]) for output in outputs]
def read_outputs():  # The next call overwrites these arrays.
    arrays = []
    for index, value in enumerate(binding.get_outputs()):
        size, buffer = math.prod(shape := value.shape()), buffers[index]
        if size > buffer.size:
            buffer = buffers[index] = pinned([max(size, 2 * buffer.size)], buffer.dtype)
        arrays.append(array := buffer[:size].reshape(shape))
        if size:
            to, source = ctypes.c_void_p(array.ctypes.data), ctypes.c_uint64(value.data_ptr())
            check(driver.cuMemcpyDtoH_v2(to, source, ctypes.c_size_t(array.nbytes)))
    return arrays"""
_RUN = """\
def run(feed):  # Call it from one thread.
    binding.clear_binding_inputs()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for output in outputs:
        binding.bind_output(output.name, {place})
    session.run_with_iobinding(binding)
    return read_outputs()"""
# The runtime's own update_inplace checks no shape, and from 1.26 to 1.29 it ignores strides.
# The real `session.run` would return nothing from its second call on.
_RUN_REPLAYED = """\
on_device, recorded = {{}}, {{}}
for output in outputs:
    binding.bind_output(output.name, {place})
def run(feed):  # Use one thread. Input names, shapes and dtypes must match the first call's.
    arrays = {{name: np.asarray(array, order='C') for name, array in feed.items()}}
    given = {{name: (array.shape, array.dtype) for name, array in arrays.items()}}
    if not recorded:
        binding.clear_binding_inputs()
    elif given != recorded:
        raise ValueError(f'The CUDA graph was captured for the inputs {{recorded}}, not {{given}}.')
    for name, array in arrays.items():
        if recorded:
            on_device[name].update_inplace(array)
        else:
            on_device[name] = ort.OrtValue.ortvalue_from_numpy(array, {place})
            binding.bind_ortvalue_input(name, on_device[name])
    session.run_with_iobinding(binding)
    recorded.update(given)
    return read_outputs()
def run_by_name(output_names, input_feed, run_options=None):
    results = dict(zip([output.name for output in outputs], run(input_feed)))
    return [results[name]{copy} for name in output_names or results]
# A plain session.run cannot replay a CUDA graph, so it is replaced. It ignores run_options.
session.run = run_by_name
session.replay = run  # For code that only has the session."""


def binding_code(device: str, device_id: int, replays: bool, pinned: bool) -> str:
    """Return code that needs `ort` and `session`, and defines `run` and perhaps `pinned`."""
    fields = {"place": f"{device!r}, {device_id}", "copy": ".copy()" * pinned}
    run = (_RUN_REPLAYED if replays else _RUN).format(**fields)
    read = _READ_PINNED.replace("DEVICE_ID", str(device_id)) if pinned else _READ
    return "\n".join([_START, read, run])
