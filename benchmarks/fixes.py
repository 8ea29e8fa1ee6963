"""What `tune` gains, checked against bare loops on the `best.py` that it writes."""

import re
import runpy
import statistics
import time
import timeit
from pathlib import Path

import numpy as np
from harness import SCRATCH, bare_session, check, exported, minilm, onnxprof_json, run
from published import optimum_export, photographs, sentences, tokenized

from onnxprof.profiler.diagnostic import Role
from onnxprof.profiler.findings import DIAGNOSTICS
from tests.slow_models import written

EXACT = ("weights_as_inputs", "einsum", "weights_dequantised", "stft", "pruned_channels")
LOSSY = ("signed_activations", "int4_accuracy_level")
LIMIT = 0.05
BERT = ("input_ids", "attention_mask", "token_type_ids")
# Each with the inputs of its tokenizer, or None if it takes images.
PUBLISHED = {
    "Xenova/all-MiniLM-L6-v2": BERT,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": BERT[:2],
    "dslim/bert-base-NER": BERT,
    "microsoft/resnet-50": None,
    "google/vit-base-patch16-224": None,
}


def speed_up(before, after, feeds, rounds=15, after_feeds=None):
    """From plain loops over the feeds, interleaved. Each pause lets the last pool stop spinning."""

    def seconds(session, feeds):
        time.sleep(0.1)
        session.run(None, feeds[0])
        return timeit.timeit(lambda: [session.run(None, feed) for feed in feeds], number=1)

    return statistics.median(
        seconds(before, feeds) / seconds(after, after_feeds or feeds) for _ in range(rounds)
    )


def error(original, changed, feeds):
    actual, expected = (
        [
            np.concatenate([y.ravel() for y in outputs])
            for outputs in zip(*(s.run(None, f) for f in feeds), strict=True)
        ]
        for s in (changed, original)
    )
    return max(
        np.linalg.norm(a - e) / np.linalg.norm(e) for a, e in zip(actual, expected, strict=True)
    )


def tuned(model, inputs, *flags):
    result = onnxprof_json("tune", model, "--goal", "latency", "--inputs", inputs, *flags)
    return result, runpy.run_path(f"{result['folder']}/best.py")["session"]()


def slow_models():
    for name in EXACT + LOSSY:
        (model, inputs), (fixed, _) = written(name, SCRATCH), written(name, SCRATCH, fixed=True)
        result, best = tuned(model, inputs, *(["--max-error", LIMIT] if name in LOSSY else []))
        feeds, threads = [dict(np.load(inputs))] * 30, result["cases"][0]["threads"]
        speed = speed_up(bare_session(fixed, threads), best, feeds)
        off = error(bare_session(model, threads), best, feeds[:1])
        figure = f"{speed:.2f}, error {off:.2g}, {result['findings'][-1]}"
        within = off <= (LIMIT if name in LOSSY else 1e-3)
        check(
            f"{name}: best.py over the fixed model's speed, from 0.9",
            figure,
            speed >= 0.9 and within,
        )


def no_false_causes():
    for model in (exported("resnet18"), minilm()):
        causes = [row["cause"] for row in onnxprof_json(model, "--budget", 8)["causes"]]
        known = [x for x in causes if x not in DIAGNOSTICS or DIAGNOSTICS[x].role is Role.CAUSE]
        check(f"no cause in {model.name}", causes, not known)


def published():
    gains = []
    for name, inputs in PUBLISHED.items():
        model = minilm() if "MiniLM" in name else optimum_export(name) / "model.onnx"
        seen, unseen = (SCRATCH / Path(name).name / part for part in ("seen", "unseen"))
        for part, folder in enumerate((seen, unseen)):
            if inputs:
                tokenized(name, sentences(100, 100 * part), folder, inputs)
            else:
                photographs(24, folder, part)
        result, best = tuned(model, seen, "--max-error", LIMIT)
        claim = re.search(r"(?:now|now has|measured) ([\d.]+)×", " ".join(result["findings"]))
        claimed = float(claim[1]) if claim else 1.0
        original = bare_session(model, result["cases"][0]["threads"])
        feeds = [dict(np.load(file)) for file in sorted(unseen.iterdir())]
        gains.append(speed_up(original, best, feeds[: 12 if inputs else 3]))
        print(name, result["best"]["fixes"], f"in {result['seconds']:.0f} s")
        check(
            "  claimed and bare gains, within 10%",
            f"{claimed} and {gains[-1]:.2f}",
            abs(claimed / gains[-1] - 1) <= 0.1,
        )
        off = error(original, best, feeds)
        check(
            "  error on unseen samples",
            f"{off:.3f} ({result['best']['output_error']} claimed)",
            off <= LIMIT,
        )
        for row in result["fixes"]:
            print(
                "        ",
                *(row[key] for key in ("fix", "status", "ratio", "output_error", "reason")),
            )
    mean = statistics.geometric_mean(gains)
    check("geometric mean of the gains, from 2 with VNNI", f"{mean:.2f}", mean >= 2)


if __name__ == "__main__":
    run([slow_models, no_false_causes, published])
