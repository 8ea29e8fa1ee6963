"""search.py TEXTS: finds the sentence that each of some queries was taken from, with fastembed."""

import sys
import time
from pathlib import Path

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

started = time.perf_counter()
name = "Xenova/all-MiniLM-L6-v2"
TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), dim=384)
model, texts = TextEmbedding(name), Path(sys.argv[1]).read_text().splitlines()
documents = np.array(list(model.embed(texts, batch_size=32)))
queries = [" ".join(text.split()[1:9]) for text in texts]
for query, vector in zip(queries, model.embed(queries, batch_size=32), strict=True):
    print(query, "->", (documents @ vector).argmax())
print(f"The work took {time.perf_counter() - started:.3f} s")
