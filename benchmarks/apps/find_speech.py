"""find_speech.py SOUNDS: finds the speech in each recording, with silero-vad."""

import sys
import time
from pathlib import Path

import numpy as np
import soundfile
import torch
from silero_vad import get_speech_timestamps, load_silero_vad

started = time.perf_counter()
model = load_silero_vad(onnx=True)
for file in sorted(Path(sys.argv[1]).iterdir()):
    audio, rate = soundfile.read(file, dtype="float32")
    repeated = np.tile(np.pad(audio, rate), 6)
    for span in get_speech_timestamps(torch.from_numpy(repeated), model, return_seconds=True):
        print(file.name, span["start"], span["end"])
print(f"The work took {time.perf_counter() - started:.3f} s")
