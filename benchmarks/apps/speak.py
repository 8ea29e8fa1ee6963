"""speak.py TEXTS VOICE: speaks each sentence with piper-tts, and prints how long it is."""

import sys
import time
from pathlib import Path

from piper import PiperVoice, SynthesisConfig

started = time.perf_counter()
voice, steady = PiperVoice.load(sys.argv[2]), SynthesisConfig(noise_w_scale=0)
for text in Path(sys.argv[1]).read_text().splitlines():
    sound = [chunk.audio_float_array for chunk in voice.synthesize(text, steady)]
    print(f"{sum(map(len, sound)) / voice.config.sample_rate:.2f}", text)
print(f"The work took {time.perf_counter() - started:.3f} s")
