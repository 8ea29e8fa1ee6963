"""A program for the guides: it prints the direction of the stripes in each sample."""

import numpy as np
import onnxruntime as ort

session = ort.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
for number, image in enumerate(np.load("samples.npz")["x"]):
    (logits,) = session.run(None, {"x": image[None]})
    print(f"image {number}: {45 * logits.argmax()} degrees")
