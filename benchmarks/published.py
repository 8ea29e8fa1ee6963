"""Published models and real data, which are made once and kept in the models' folder."""

import json
import re
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from harness import MODELS, SCRATCH
from PIL import Image, ImageDraw, ImageFont

PACKAGES = ["torch", "torchaudio", "optimum-onnx[onnxruntime]", "silero-vad", "soundfile"]
PACKAGES += ["scikit-image", "fastembed", "piper-tts", "rapidocr-onnxruntime"]


def environment(name, packages):
    if not (folder := MODELS / name).exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *packages], check=True)
    return folder / "bin"


def apps(program="python"):
    """A program in an environment that has the users' libraries, and not onnxprof."""
    return environment("apps", PACKAGES) / program


def genai():
    """Its builder needs a newer transformers than optimum allows."""
    return (
        environment("genai", ["torch", "onnxruntime-genai", "onnx-ir", "transformers"]) / "python"
    )


def nncf():
    return environment("nncf", ["nncf", "onnx", "onnxruntime", "msgspec"]) / "python"


def genai_export(model, precision="fp32"):
    if not (folder := MODELS / f"{Path(model).name}-genai-{precision}").exists():
        build = [genai(), "-m", "onnxruntime_genai.models.builder", "-m", model, "-o", folder]
        build += ["-p", precision, "-e", "cpu", "-c", SCRATCH / "genai"]
        subprocess.run(
            [*build, "--extra_options", "hf_token=false"], check=True, capture_output=True
        )
    return folder


def optimum_export(model):
    if not (folder := MODELS / Path(model).name).exists():
        export = [apps("optimum-cli"), "export", "onnx", "--model", model, folder]
        subprocess.run(export, check=True, capture_output=True)
    return folder


def sentences(count, start=0):
    """English prose of many lengths, from Python's own reference manual."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    matches = re.findall(r"(?<=\. )[A-Z][a-z][A-Za-z ,;'-]{12,400}\.(?= )", text)
    # After the plain ones come those with code and signs in them.
    matches += re.findall(r"(?<=\. )[A-Z][a-z][^.]{12,300}\.(?= )", text)
    return list(dict.fromkeys(matches))[start : start + count]


def speech():
    """About a minute of it at 16 kHz. It needs Debian's espeak-ng and sox."""
    if not (path := MODELS / "speech.wav").exists():
        speak = ["espeak-ng", "--stdout", " ".join(sentences(10))]
        spoken = subprocess.run(speak, check=True, capture_output=True).stdout
        subprocess.run(["sox", "-V1", "-", "-r", "16000", path], input=spoken, check=True)
    return path


def utterances(count, folder, start=0):
    """A folder of spoken phrases at 16 kHz, normalized as wav2vec2 takes them."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, text in enumerate(sentences(count, start)):
        speak = ["espeak-ng", "-v", "en-us", "--stdout", " ".join(text.split()[:6])]
        spoken = subprocess.run(speak, check=True, capture_output=True).stdout
        convert = ["sox", "-V1", "-", "-r", "16000", "-t", "f32", "-"]
        wave = np.frombuffer(subprocess.check_output(convert, input=spoken), "f")
        np.savez(folder / f"{index}.npz", input_values=((wave - wave.mean()) / wave.std())[None])
    return folder


def recordings(count, folder, start=0):
    """A folder with a spoken sentence in each file, at 16 kHz."""
    folder.mkdir(parents=True, exist_ok=True)
    for index, text in enumerate(sentences(count, start)):
        speak = ["espeak-ng", "-v", "en-us", "-s", "140", "--stdout", text]
        spoken = subprocess.run(speak, check=True, capture_output=True).stdout
        convert = ["sox", "-V1", "-", "-r", "16000", folder / f"{index}.wav"]
        subprocess.run(convert, input=spoken, check=True)


def tokenized(
    repository, texts, folder, names=("input_ids", "attention_mask", "token_type_ids"), batch=1
):
    """A folder with a sample for each batch of texts, which are padded to their longest."""
    code = (
        "import sys, transformers; "
        "print(transformers.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2:]).input_ids)"
    )
    done = subprocess.run([apps(), "-c", code, repository, *texts], check=True, capture_output=True)
    folder.mkdir(parents=True, exist_ok=True)
    rows = json.loads(done.stdout)
    for index in range(len(rows) // batch):
        part = rows[index * batch : (index + 1) * batch]
        ids = np.array([row + [0] * (max(map(len, part)) - len(row)) for row in part])
        arrays = [ids, (ids > 0).astype(ids.dtype), np.zeros_like(ids)]
        np.savez(folder / f"{index}.npz", **dict(zip(names, arrays, strict=False)))
    return folder


def photographs(count, folder, seed=0, name="pixel_values", side=224, normalized=True):
    """A folder of random crops of scikit-image's photographs, normalized as for ImageNet."""
    code = """
import sys, numpy as np
from skimage import data, transform
count, folder, seed, name, side, normalized = sys.argv[1:]
random = np.random.default_rng(int(seed))
photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
photos.append(data.stereo_motorcycle()[0])
for index in range(int(count)):
    photo = photos[index % len(photos)]
    size = random.integers(180, min(photo.shape[:2]))
    top, left = (random.integers(0, length - size + 1) for length in photo.shape[:2])
    crop = transform.resize(photo[top : top + size, left : left + size], [int(side)] * 2)
    if normalized == "True":
        crop = (crop - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    np.savez(f"{folder}/{index}.npz", **{name: crop.transpose(2, 0, 1)[None].astype("f")})
"""
    folder.mkdir(parents=True, exist_ok=True)
    arguments = map(str, (count, folder, seed, name, side, normalized))
    subprocess.run([apps(), "-c", code, *arguments], check=True)
    return folder


def images(count, folder, seed=0):
    """The same crops as image files."""
    for file in list(photographs(count, folder, seed, "x", normalized=False).iterdir()):
        pixels = np.load(file)["x"][0].transpose(1, 2, 0) * 255
        Image.fromarray(pixels.astype("B")).save(file.with_suffix(".png"))
        file.unlink()


def pages(count, folder, start=0):
    for file in list(text_pages(count, folder, start).iterdir()):
        pixels = (np.load(file)["x"][0].transpose(1, 2, 0) + 1) * 127.5
        Image.fromarray(pixels.round().astype("B")).save(file.with_suffix(".png"))
        file.unlink()


def _printed(lines, width, line_height):
    """Black text on white, from -1 to 1 and with its channels first, as PaddleOCR takes it."""
    font = ImageFont.load_default(line_height * 2 // 3)
    image = Image.new("RGB", (width, line_height * len(lines)), "white")
    for row, line in enumerate(lines):
        ImageDraw.Draw(image).text((4, row * line_height + 4), line, "black", font)
    return np.asarray(image, "f").transpose(2, 0, 1) / 127.5 - 1


def text_lines(count, folder, start=0, batch=6, width=None):
    """A folder of batches of printed lines. Without a `width`, each has that of its longest."""
    folder.mkdir(parents=True, exist_ok=True)
    texts = sentences(count * batch, start)
    for index in range(count):
        lines = [text[: 16 + 5 * (index % 8)] for text in texts[index * batch :][:batch]]
        images = [_printed([x], width or 16 * max(map(len, lines)) + 16, 48) for x in lines]
        np.savez(folder / f"{index}.npz", x=np.stack(images))
    return folder


def text_pages(count, folder, start=0, side=736):
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        lines = [text[:60] for text in sentences(side // 32, start + 5 * index)]
        np.savez(folder / f"{index}.npz", x=_printed(lines, side, 32)[None])
    return folder
