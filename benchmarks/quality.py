"""What `tune --max-drop 1%` gains, against bare loops, unseen samples and other quantizers."""

import gzip
import os
import re
import runpy
import statistics
import subprocess
from pathlib import Path

import numpy as np
from fixes import speed_up
from harness import (
    MODELS,
    SCRATCH,
    bare_session,
    check,
    minilm,
    onnxprof_json,
    paddle_ocr,
    run,
    yolo,
)
from peers import TOOLS, feeds_in, outputs, scored
from published import (
    nncf,
    optimum_export,
    photographs,
    sentences,
    text_lines,
    text_pages,
    tokenized,
    utterances,
)

LIMIT = 0.01
# Another tool is stopped after this long. With 0, none is run.
PEER_S = int(os.environ.get("PEER_SECONDS", 600))
FASHION = Path("/usr/share/datasets/fashion-mnist")
MINILM, SST2 = (
    "Xenova/all-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)


def _exported(name):
    return lambda: optimum_export(name) / "model.onnx"


def _texts(name, inputs):
    names = ("input_ids", "attention_mask", "token_type_ids")[:inputs]
    return lambda folder, part: tokenized(
        name, sentences((1200, 300)[part], 1200 * part), folder, names
    )


def _photographs(count, *more):
    return lambda folder, part: photographs(count // (1 + part), folder, part, *more)


# Each with what fills a folder with its samples: part 0 for tuning, and part 1 never to be seen.
WORKLOADS = {
    "MiniLM": (minilm, _texts(MINILM, 3)),
    "DistilBERT": (_exported(SST2), _texts(SST2, 2)),
    "ResNet-50": (_exported("microsoft/resnet-50"), _photographs(300)),
    "ViT": (_exported("google/vit-base-patch16-224"), _photographs(160)),
    "YOLOv8n": (yolo, _photographs(400, "images", 320, False)),
    "PP-OCR-det": (
        lambda: paddle_ocr("ch_PP-OCRv4_det"),
        lambda folder, part: text_pages(100 // (1 + part), folder, 600 * part, 384),
    ),
    "PP-OCR-rec": (
        lambda: paddle_ocr("ch_PP-OCRv4_rec"),
        lambda folder, part: text_lines((1200, 300)[part], folder, 1200 * part, 1),
    ),
    "wav2vec2": (
        _exported("facebook/wav2vec2-base-960h"),
        lambda folder, part: utterances(120 // (1 + part), folder, 600 * part),
    ),
}


def workload(name):
    model, fill = WORKLOADS[name]
    folders = [MODELS / "quality" / name / part for part in ("seen", "unseen")]
    for part, folder in enumerate(folders):
        if not folder.exists():
            fill(folder, part)
    return model(), *folders


def peer(name, tool):
    """Its model, or words for why there is none. Either is kept for the next run."""
    model, seen, _ = workload(name)
    target, failure = seen.with_name(f"{tool}.onnx"), seen.with_name(f"{tool}.txt")
    if not target.exists() and not failure.exists():
        command = [nncf(), Path(__file__).with_name("peers.py"), tool, model, seen, target]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True, timeout=PEER_S)
        except subprocess.TimeoutExpired:
            failure.write_text(f"not done in {PEER_S} s")
        except subprocess.CalledProcessError as error:
            failure.write_text(f"fails: {error.stderr.strip().splitlines()[-1][:200]}")
    return failure.read_text() if failure.exists() else target


def _measured(name):
    model, seen, unseen = workload(name)
    result = onnxprof_json("tune", model, "--goal=latency", "--inputs", seen, "--max-drop", LIMIT)
    claim = re.search(r"(?:now|now has|measured) ([\d.]+)×", " ".join(result["findings"]))
    claimed, threads = float(claim[1]) if claim else 1.0, result["cases"][0]["threads"]
    print(name, *result["findings"], sep="\n    ")
    for row in result["fixes"]:
        print(
            "       ",
            *(row[x] for x in ("fix", "status", "ratio", "quality_drop", "seconds", "reason")),
        )
    original, feeds = bare_session(model, threads), feeds_in(unseen)
    expected = outputs(original, feeds)
    timed = feeds[: max(round(150 / result["cases"][0]["latency_ms"]), 1)]

    def figures(session):
        score = scored(outputs(session, feeds), expected, feeds)
        return speed_up(original, session, timed, rounds=9), score.drop, score.metric

    gain, drop, metric = figures(runpy.run_path(f"{result['folder']}/best.py")["session"]())
    check(
        "  claimed and bare gains, within 10%",
        f"{claimed} and {gain:.2f}",
        abs(claimed / gain - 1) <= 0.1,
    )
    check(
        f"  accuracy loss by {metric} on {len(feeds)} unseen samples", f"{drop:.2%}", drop <= LIMIT
    )
    return gain, figures, threads


def table():
    gains = []
    for name in os.environ.get("ONLY", " ".join(WORKLOADS)).split():
        gain, figures, threads = _measured(name)
        gains.append(gain)
        for tool in TOOLS if PEER_S else ():
            if isinstance(model := peer(name, tool), str):
                print(f"         {tool}: {model}")
                continue
            try:
                speed, drop, _ = figures(bare_session(model, threads))
            except Exception as error:
                print(f"         {tool}: its model does not run: {str(error)[:200]}")
                continue
            what = f"  {tool} is not faster within the limit"
            check(what, f"{speed:.2f}×, loss {drop:.2%}", drop > LIMIT or speed <= gain)
    wanted = 2.2 if "vnni" in Path("/proc/cpuinfo").read_text() else 1.6
    mean = statistics.geometric_mean(gains)
    check(f"geometric mean of the gains, from {wanted}", f"{mean:.2f}", mean >= wanted)


def _fashion(part):
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"{part}-{kind}-ubyte.gz").read_bytes()), "B")
        for kind in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 1, 28, 28).astype("f") / 255, labels[8:].astype(int)


def _trained():
    if (path := MODELS / "fashion.onnx").exists():
        return path
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = []
    for inputs, width in ((1, 32), (32, 64), (64, 128)):
        layers += [
            nn.Conv2d(inputs, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 9, 10))
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    images, labels = (torch.tensor(array[:20_000]) for array in _fashion("train"))
    for x, y in zip(images.split(64), labels.split(64), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    free = {"dynamic_shapes": ({0: "batch"},), "external_data": False}
    torch.onnx.export(network.eval(), (images[:2],), path, input_names=["x"], **free)
    return path


def fashion():
    """It needs Debian's dataset-fashion-mnist. The search gets one half of the test images."""
    model, (images, labels) = _trained(), _fashion("t10k")
    np.savez(inputs := SCRATCH / "fashion.npz", x=images[:5000], y=labels[:5000])
    flags = ["--inputs", inputs, "--labels=y", "--max-drop=1%", "--batch=50", "--budget=60"]
    result = onnxprof_json("tune", model, *flags)
    print(*result["findings"], sep="\n")
    best = runpy.run_path(f"{result['folder']}/best.py")["session"]()
    before, after = (
        np.mean(
            [session.run(None, {"x": x})[0].argmax(1) for x in np.split(images[5000:], 100)]
            == labels[5000:].reshape(100, -1)
        )
        for session in (bare_session(model, 1), best)
    )
    claimed, count = result["best"]["quality"], result["best"]["quality_samples"]
    noise = 1.96 * (after * (1 - after) * (1 / count + 1 / 5000)) ** 0.5
    figure = f"{claimed:.2%} and {after:.2%}, which chance can part by {noise:.2%}"
    check(
        "claimed accuracy, and that on 5,000 unseen images", figure, abs(claimed - after) <= noise
    )
    check("accuracy loss on those, within 1%", f"{before - after:.2%}", before - after <= LIMIT)


if __name__ == "__main__":
    run([fashion, table])
