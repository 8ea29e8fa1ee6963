"""classify_text.py TEXTS FOLDER: tells the mood of each sentence, with an optimum pipeline."""

import sys
import time
from pathlib import Path

from optimum.onnxruntime import ORTModelForSequenceClassification
from transformers import pipeline

started = time.perf_counter()
model = ORTModelForSequenceClassification.from_pretrained(sys.argv[2])
classify = pipeline("text-classification", model, tokenizer=sys.argv[2])
for answer in classify(Path(sys.argv[1]).read_text().splitlines(), batch_size=16):
    print(answer["label"], f"{answer['score']:.3f}")
print(f"The work took {time.perf_counter() - started:.3f} s")
