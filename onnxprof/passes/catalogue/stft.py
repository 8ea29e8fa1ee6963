"""Write an STFT as a strided convolution.

Finds: An STFT of a real signal with a constant window.
Why it is slow: The runtime transforms one frame at a time, with no well-tuned kernel.
Example: STFT -> Conv, Transpose, Reshape.
Leaves alone: Complex signals, a window that is an input, and frames longer than 4,096.
"""

import numpy as np

from onnxprof.errors import InputError
from onnxprof.graph.graph import Node
from onnxprof.passes.base import Pass
from onnxprof.passes.editor import Editor
from onnxprof.profiler.diagnostics.stft import MAX_LENGTH, find


def apply(editor: Editor, nodes: list[Node]) -> None:
    for node in nodes:
        step, given = editor.value(node.inputs[1]), node.inputs[2]
        window = editor.value(given) if given else np.ones(editor.value(node.inputs[3]).item())
        if (size := len(window)) > MAX_LENGTH:
            raise InputError(f"the frames of {node.name} are longer than {MAX_LENGTH:,}")
        bins = size // 2 + 1 if node.attributes.get("onesided", 1) else size
        angles = -2 * np.pi / size * (np.outer(np.arange(bins), np.arange(size)) % size)
        filters = (np.stack([np.cos(angles), np.sin(angles)], 1) * window).reshape(-1, 1, size)
        # The signal may lack its last axis of size 1. A -1 would fail on an empty batch.
        signal = editor.unsqueeze(editor.add("Flatten", node.inputs[0]), 1)
        spectrum = editor.add("Conv", signal, filters.astype(np.float32), strides=[step.item()])
        frames = editor.add("Transpose", spectrum, perm=[0, 2, 1])
        editor.replace(node, editor.add("Reshape", frames, [0, 0, bins, 2]), "Conv")


PASSES = [Pass("stft", find, apply)]
