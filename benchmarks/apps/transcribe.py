"""transcribe.py FOLDER AUDIO: transcribes 16 kHz speech with optimum's export of Whisper."""

import sys
from pathlib import Path

import soundfile
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from timers import time_calls
from transformers import AutoProcessor

model = ORTModelForSpeechSeq2Seq.from_pretrained(sys.argv[1])
for part in model.parts:
    time_calls(Path(part.session._model_path).stem, part.session)
processor, (audio, rate) = AutoProcessor.from_pretrained(sys.argv[1]), soundfile.read(sys.argv[2])
for start in range(0, len(audio), 20 * rate):
    features = processor(audio[start : start + 20 * rate], sampling_rate=rate, return_tensors="pt")
    tokens = model.generate(features.input_features, language="en", max_new_tokens=96)
    print(processor.batch_decode(tokens, skip_special_tokens=True)[0])
