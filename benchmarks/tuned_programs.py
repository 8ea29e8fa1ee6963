"""What `tune -- COMMAND` gains on programs, checked with `best.py` on inputs that it never saw."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import COMMAND, MODELS, SCRATCH, check, piper_voice, run
from published import apps, images, optimum_export, pages, recordings, sentences

from onnxprof.results.storage import read_recording
from onnxprof.tuner.fixes import is_lossy
from onnxprof.tuner.program.printed_output import difference
from onnxprof.tuner.program.summary import time_ratio

LIMIT, BUDGET_S, EXACT_BUDGET_S, PAIRS = 0.01, 300, 100, 2
WANTED = 1.7
APPS = Path(__file__).parent / "apps"


def _texts(count):
    return lambda path, part: path.write_text("\n".join(sentences(count, 450 * part)))


# Each with what makes its inputs, part 0 for tuning and part 1 never to be seen, and its model.
PROGRAMS = {
    "search": (_texts(450), None),
    "classify_text": (
        _texts(320),
        lambda: optimum_export("distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    ),
    "read_pages": (lambda path, part: pages(3, path, 450 * part), None),
    "speak": (_texts(12), piper_voice),
    "recognise_speech": (
        lambda path, part: recordings(6, path, 450 * part),
        lambda: optimum_export("openai/whisper-tiny"),
    ),
    "classify_images": (
        lambda path, part: images(80, path, part),
        lambda: optimum_export("microsoft/resnet-50"),
    ),
    "find_speech": (lambda path, part: recordings(8, path, 450 * part), None),
}


def command(name, part):
    fill, model = PROGRAMS[name]
    if not (inputs := MODELS / "programs" / f"{name}-{part}").exists():
        inputs.parent.mkdir(exist_ok=True)
        fill(inputs, part)
    return list(map(str, [apps(), APPS / f"{name}.py", inputs, *([model()] if model else [])]))


def _tuned(name, *flags):
    out, started = Path(tempfile.mkdtemp(dir=SCRATCH)), time.perf_counter()
    words = [
        *COMMAND,
        "tune",
        *map(str, flags),
        "--rerun",
        "--verbose",
        "--out",
        out,
        "--",
        *command(name, 0),
    ]
    print(
        subprocess.run(
            words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, check=False
        ).stdout
    )
    print(f"tune {' '.join(map(str, flags))} took {time.perf_counter() - started:.0f} s")
    return out, read_recording(out)


def _interleaved(name, folder):
    """The gains of the whole command and of its work, and how what it printed differs."""
    python, *words = command(name, 1)
    # The programs' environment has no onnxprof, unless this lets it in.
    env = {key: text for key, text in os.environ.items() if key != "PYTHONPATH"}

    def timed(*best):
        started = time.perf_counter()
        done = subprocess.run(
            [python, *best, *words], capture_output=True, text=True, env=env, check=True
        )
        assert "best.py: warning" not in done.stderr, done.stderr
        work_s = float(re.search(r"The work took ([\d.]+) s", done.stdout)[1])
        return time.perf_counter() - started, work_s, done.stdout

    pairs = [(timed(), timed(folder / "best.py")) for _ in range(PAIRS)]
    whole, work = (statistics.geometric_mean(a[at] / b[at] for a, b in pairs) for at in (0, 1))
    return whole, work, difference([a[2] for a, _ in pairs], pairs[0][1][2], LIMIT)


def _gain(name, folder, recording):
    if not (ratio := time_ratio(recording.validation)) or not recording.validation.edits:
        return 1.0
    whole, work, seen = _interleaved(name, folder)
    figure = f"{1 / ratio.value:.2f} and {whole:.2f}; its work gains {work:.2f}"
    check(
        f"{name}: claimed and unseen gains, within 10%", figure, abs(whole * ratio.value - 1) <= 0.1
    )
    check(f"{name}: its answers on unseen inputs", seen, max(seen.share, seen.moved) <= LIMIT)
    check(f"{name}: it is not slower", f"{work:.2f}", work >= 1)
    return work


def table():
    gains = {}
    for name in os.environ.get("ONLY", " ".join(PROGRAMS)).split():
        folder, recording = _tuned(name, "--max-drop", LIMIT, "--budget", BUDGET_S)
        gain = exact = _gain(name, folder, recording)
        if any(is_lossy(c) for search in recording.searches for c in search.result.winner):
            exact = _gain(name, *_tuned(name, "--budget", EXACT_BUDGET_S))
        gains[name] = gain
        print(f"====== {name}: {gain:.2f}, and {exact:.2f} from exact changes alone")
        sys.stdout.flush()
    mean = statistics.geometric_mean(gains.values())
    check(
        f"geometric mean of the gains in working time, from {WANTED}", f"{mean:.2f}", mean >= WANTED
    )


if __name__ == "__main__":
    run([table])
