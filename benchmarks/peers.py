"""Quantizes a model with another tool: `peers.py TOOL MODEL SAMPLES TARGET`.

It runs in NNCF's own environment, so it imports no more of onnxprof than the metrics.
"""

import os
import sys
from pathlib import Path

import numpy as np
import onnx

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["NNCF_CI"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))
import onnxruntime as ort

from onnxprof.bench.metrics.scorer import Row, Scorer

# The sizes of the calibration set, and of NNCF's validation set.
CALIBRATION_SAMPLES, VALIDATION_SAMPLES = 32, 48


def feeds_in(folder):
    return [dict(np.load(file)) for file in sorted(folder.iterdir(), key=lambda x: int(x.stem))]


def outputs(session, feeds):
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]


def scored(actual, expected, feeds, metric=None):
    scores = Scorer(metric).score(lambda: map(Row, actual, expected, feeds))
    return scores and scores.score


def static(model, feeds, target):
    from onnxruntime.quantization import quantize_static

    class Reader:
        waiting = iter(feeds[1::2][:CALIBRATION_SAMPLES])

        def get_next(self):
            return next(self.waiting, None)

    quantize_static(onnx.load(model), target, Reader())


def dynamic(model, feeds, target):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(onnx.load(model), target)


def accuracy_aware(model, feeds, target):
    import nncf

    validation_set = feeds[::2][:VALIDATION_SAMPLES]
    expected = outputs(ort.InferenceSession(model), validation_set)
    metric = scored(expected, expected, validation_set).metric

    def validate(proto, indices):
        indices = list(indices)
        some, wanted = ([rows[index] for index in indices] for rows in (validation_set, expected))
        actual = outputs(ort.InferenceSession(proto.SerializeToString()), some)
        score = scored(actual, wanted, some, metric)
        return score.after if score else 1.0, None

    proto = onnx.load(model)
    # Its scales for each channel need this opset.
    if max(opset.version for opset in proto.opset_import) < 13:
        proto = onnx.version_converter.convert_version(proto, 13)
    attends = sum(node.op_type == "Softmax" for node in proto.graph.node) > 3
    quantized = nncf.quantize_with_accuracy_control(
        proto,
        nncf.Dataset(feeds[1::2][:CALIBRATION_SAMPLES]),
        nncf.Dataset(range(len(validation_set)), validation_set.__getitem__),
        validate,
        max_drop=0.01,
        subset_size=CALIBRATION_SAMPLES,
        model_type=nncf.ModelType.TRANSFORMER if attends else None,
    )
    onnx.save(quantized, target)


TOOLS = {"quantize_static": static, "quantize_dynamic": dynamic, "NNCF": accuracy_aware}

if __name__ == "__main__":
    tool, model, samples, target = sys.argv[1:]
    TOOLS[tool](model, feeds_in(Path(samples)), target)
