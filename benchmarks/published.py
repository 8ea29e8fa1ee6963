"""Published models and real data, which are made once and kept in the models' folder."""

import json
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from harness import MODELS, SCRATCH

PACKAGES = ["torch", "torchaudio", "optimum-onnx[onnxruntime]", "silero-vad", "soundfile"]
PACKAGES += ["scikit-image"]


def _environment(name, packages):
    if not (folder := MODELS / name).exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
    return folder / "bin"


def apps(program="python"):
    """A program in an environment that has the users' libraries, and not onnxprof."""
    return _environment("apps", PACKAGES) / program


def genai():
    """Its builder needs a newer transformers than optimum allows."""
    return (
        _environment("genai", ["torch", "onnxruntime-genai", "onnx-ir", "transformers"]) / "python"
    )


def genai_export(model, precision="fp32"):
    if not (folder := MODELS / f"{Path(model).name}-genai-{precision}").exists():
        build = [genai(), "-m", "onnxruntime_genai.models.builder", "-m", model, "-o", folder]
        build += ["-p", precision, "-e", "cpu", "-c", SCRATCH / "genai"]
        subprocess.run(
            [*build, "--extra_options", "hf_token=false"], check=True, capture_output=True
        )
    return folder


def optimum_export(model, *options):
    if not (folder := MODELS / Path(model).name).exists():
        export = [apps("optimum-cli"), "export", "onnx", "--model", model, *options, folder]
        subprocess.run(export, check=True, capture_output=True)
    return folder


def sentences(count, start=0):
    """English prose of many lengths, from Python's own reference manual."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    found = re.findall(r"(?<=\. )[A-Z][a-z][A-Za-z ,;'-]{12,400}\.(?= )", text)
    return list(dict.fromkeys(found))[start : start + count]


def speech():
    """About a minute of it at 16 kHz. It needs Debian's espeak-ng and sox."""
    if not (path := MODELS / "speech.wav").exists():
        speak = ["espeak-ng", "--stdout", " ".join(sentences(10))]
        spoken = subprocess.run(speak, check=True, capture_output=True).stdout
        subprocess.run(["sox", "-V1", "-", "-r", "16000", path], input=spoken, check=True)
    return path


def tokenised(repository, texts, folder, names=("input_ids", "attention_mask", "token_type_ids")):
    """A folder with a sample for each text."""
    code = (
        "import sys, transformers; "
        "print(transformers.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2:]).input_ids)"
    )
    done = subprocess.run([apps(), "-c", code, repository, *texts], check=True, capture_output=True)
    folder.mkdir(parents=True, exist_ok=True)
    for index, ids in enumerate(json.loads(done.stdout)):
        arrays = [[ids], [[1] * len(ids)], [[0] * len(ids)]]
        np.savez(folder / f"{index}.npz", **dict(zip(names, arrays, strict=False)))
    return folder


def photographs(count, folder, seed=0, name="pixel_values"):
    """A folder of random crops of scikit-image's photographs, normalised as for ImageNet."""
    code = """
import sys, numpy as np
from skimage import data, transform
count, folder, seed, name = sys.argv[1:]
random = np.random.default_rng(int(seed))
photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
photos.append(data.stereo_motorcycle()[0])
for index in range(int(count)):
    photo = photos[index % len(photos)]
    size = random.integers(180, min(photo.shape[:2]))
    top, left = (random.integers(0, side - size + 1) for side in photo.shape[:2])
    crop = transform.resize(photo[top : top + size, left : left + size], (224, 224))
    crop = (crop - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.savez(f"{folder}/{index}.npz", **{name: crop.transpose(2, 0, 1)[None].astype("f")})
"""
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run([apps(), "-c", code, str(count), folder, str(seed), name], check=True)
    return folder
