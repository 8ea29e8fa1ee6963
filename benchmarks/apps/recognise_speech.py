"""recognise_speech.py SOUNDS FOLDER: writes down each recording, with optimum's Whisper."""

import sys
import time
from pathlib import Path

import soundfile
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from transformers import AutoProcessor

started = time.perf_counter()
model = ORTModelForSpeechSeq2Seq.from_pretrained(sys.argv[2])
processor = AutoProcessor.from_pretrained(sys.argv[2])
for file in sorted(Path(sys.argv[1]).iterdir()):
    audio, rate = soundfile.read(file)
    features = processor(audio, sampling_rate=rate, return_tensors="pt").input_features
    tokens = model.generate(features, language="en", max_new_tokens=48)
    print(processor.batch_decode(tokens, skip_special_tokens=True)[0])
print(f"The work took {time.perf_counter() - started:.3f} s")
