"""read_pages.py IMAGES: reads the text on each page, with RapidOCR."""

import sys
import time
from pathlib import Path

from rapidocr_onnxruntime import RapidOCR

started = time.perf_counter()
read = RapidOCR()
for file in sorted(Path(sys.argv[1]).iterdir()):
    for _, text, _ in read(file)[0]:
        print(text)
print(f"The work took {time.perf_counter() - started:.3f} s")
