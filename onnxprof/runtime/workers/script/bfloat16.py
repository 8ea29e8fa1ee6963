"""Calls a session whose inputs or outputs are bfloat16, a type that numpy does not have."""

import ctypes
from typing import Any

import numpy as np
import onnxruntime as ort

TYPE_NAME, TYPE_NUMBER = "tensor(bfloat16)", 16


def has_bfloat16(session: Any) -> bool:
    return any(value.type == TYPE_NAME for value in (*session.get_inputs(), *session.get_outputs()))


def as_values(session: Any, feed: dict[str, Any]) -> dict[str, Any]:
    """Turn arrays into `OrtValue`s, rounding those that the session takes as bfloat16."""
    in_bfloat16 = {value.name for value in session.get_inputs() if value.type == TYPE_NAME}
    return {
        name: _to_bfloat16(array)
        if name in in_bfloat16
        else ort.OrtValue.ortvalue_from_numpy(array)
        for name, array in feed.items()
    }


def _to_bfloat16(array: Any) -> Any:
    # A bfloat16 is the upper half of a float32.
    bits = np.asarray((array.astype(np.float32).view(np.uint32) + 0x8000) >> 16, np.uint16)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, TYPE_NUMBER)


def as_array(value: Any) -> Any:
    if value.data_type() != TYPE_NAME:
        return value.numpy()
    content = ctypes.string_at(value.data_ptr(), 2 * int(np.prod(value.shape())))
    widened = np.frombuffer(content, np.uint16).astype(np.uint32) << 16
    return widened.view(np.float32).reshape(value.shape())
