"""Maps and diagnoses a model's real kernels in this process, with times that the test chooses."""

import dataclasses
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime as ort
from msgspec.structs import replace
from onnx.helper import tensor_dtype_to_np_dtype

from onnxprof.graph.model import open_model
from onnxprof.profiler.findings import with_causes
from onnxprof.profiler.kernel_mapping.profile_kernels import with_kernels
from onnxprof.results.measurement import Clocking, Input
from onnxprof.results.settings import make_settings
from onnxprof.runtime.context import Context
from onnxprof.runtime.host import working_host
from onnxprof.runtime.plan import Plan
from onnxprof.runtime.timers.optimized_graph import read_optimized
from onnxprof.runtime.timers.trace import Tracing
from onnxprof.runtime.timers.trace_reader import read_trace
from onnxprof.runtime.workers.script.arrays import save_arrays
from tests import graphs
from tests.running import recorded, timed

LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED"}


def ones(proto, size=1):
    """Return inputs of ones, in which every free dimension has this size."""
    tensors = {value.name: value.type.tensor_type for value in proto.graph.input}
    return {
        name: np.ones(
            [dim.dim_value or size for dim in tensor.shape.dim],
            tensor_dtype_to_np_dtype(tensor.elem_type),
        )
        for name, tensor in tensors.items()
    }


def _trace(model, feed, opt, folder):
    options = ort.SessionOptions()
    level = f"ORT_{LEVELS.get(opt, 'ENABLE_ALL')}"
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "trace")
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    session = ort.InferenceSession(model.path, options, ["CPUExecutionProvider"])
    session.run(None, feed)
    trace = read_trace(Path(session.end_profiling()))
    return Tracing(
        trace.kernels, trace.average([[0]]), read_optimized(folder / "optimized.onnx")[1]
    )


def measured(proto, feed=None, opt="all", call_us=lambda traced: 100, **fields):
    """Return a measurement in which each call of a traced kernel takes `call_us` of it."""
    feed = feed or ones(proto)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = open_model(graphs.save(proto, folder / "net.onnx"), "model", folder)
        tracing = _trace(model, feed, opt, folder)
        times_us = tracing.averages.calls * list(map(call_us, tracing.kernels))
        case = timed([times_us.sum() / 1e3] * 12, provider="cpu", threads=1, opt=opt)
        shapes = {name: list(array.shape) for name, array in feed.items()}
        inputs = [Input(name, str(feed[name].dtype), shapes[name], "", "") for name in feed]
        case = replace(case, timing="host", clockings=[Clocking(0, 0, 0)], inputs=inputs, **fields)
        save_arrays(folder / "inputs.npz", feed)
        host = working_host(make_settings({"provider": "cpu"}), Context(folder))
        plan = Plan(case, host, model, model, folder / "inputs.npz", shapes)
        averages = dataclasses.replace(tracing.averages, self_us=times_us[None])
        tracing = dataclasses.replace(tracing, averages=averages)
        return with_causes(plan.knowing(with_kernels(plan, tracing, {})))


def mapped(proto, feed=None, **options):
    """Return the result of a profile that holds only that measurement."""
    return recorded(measured(proto, feed, **options))
