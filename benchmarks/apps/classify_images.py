"""classify_images.py IMAGES FOLDER: names what each image shows, with an optimum pipeline."""

import sys
import time
from pathlib import Path

from optimum.onnxruntime import ORTModelForImageClassification
from transformers import pipeline

started = time.perf_counter()
model = ORTModelForImageClassification.from_pretrained(sys.argv[2])
classify = pipeline("image-classification", model, image_processor=sys.argv[2])
for file in sorted(Path(sys.argv[1]).iterdir()):
    print(file.name, classify(str(file))[0]["label"])
print(f"The work took {time.perf_counter() - started:.3f} s")
