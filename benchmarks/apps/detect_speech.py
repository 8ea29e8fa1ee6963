"""detect_speech.py AUDIO: finds the speech in ten minutes of 16 kHz audio, with silero-vad."""

import sys

import numpy as np
import soundfile
import torch
from silero_vad import get_speech_timestamps, load_silero_vad
from timers import time_calls

model = load_silero_vad(onnx=True)
time_calls("silero_vad", model.session)
audio, rate = soundfile.read(sys.argv[1], dtype="float32")
found = get_speech_timestamps(torch.from_numpy(np.resize(audio, 600 * rate)), model)
print(len(found), "spells of speech, the first of them", found[0])
