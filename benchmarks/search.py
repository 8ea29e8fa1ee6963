"""Whether `tune` keeps its budget, how far it gets in it, and what it finds on a busy machine."""

from census_models import STUDIED
from harness import (
    BURSTS,
    SCRATCH,
    STEADY,
    beside,
    check,
    exported,
    minilm,
    onnxprof_json,
    paddle_ocr,
    run,
    yolo,
)
from published import optimum_export, photographs, sentences, text_lines, text_pages, tokenized

from onnxprof.tuner.fixes import FIXES, precision_of

MINILM = "Xenova/all-MiniLM-L6-v2"
COVERED = ["MiniLM", "YOLOv8n", "resnet50", "PP-OCRv4 detector", "convnext_tiny", "DNSMOS"]
# Each gives a model, and fills a folder with its samples.
WORKLOADS = {
    "PP-OCR's orientation classifier": lambda folder: (
        paddle_ocr("ch_ppocr_mobile_v2.0_cls"),
        text_lines(40, folder, batch=1, width=192),
    ),
    "YOLOv8n": lambda folder: (yolo(), photographs(24, folder, 0, "images", 320, False)),
    "MiniLM, on 30 ragged batches": lambda folder: (
        minilm(),
        tokenized(MINILM, sentences(240), folder, batch=8),
    ),
    "PP-OCR's recognizer, on ragged batches": lambda folder: (
        paddle_ocr("ch_PP-OCRv4_rec"),
        text_lines(16, folder),
    ),
    "PP-OCR's detector": lambda folder: (paddle_ocr("ch_PP-OCRv4_det"), text_pages(8, folder)),
    "ViT, on batches of 8": lambda folder: (
        optimum_export("google/vit-base-patch16-224") / "model.onnx",
        photographs(48, folder),
        "--batch=8",
    ),
}


def print_trials(result):
    for row in result["fixes"]:
        figures = (row[key] for key in ("fix", "status", "ratio", "output_error", "seconds"))
        print("        ", *figures, row["reason"] or "")


def budgets():
    for index, (name, workload) in enumerate(WORKLOADS.items()):
        model, inputs, *flags = workload(SCRATCH / str(index))
        flags += ["--goal=latency", "--max-error=0.05", "--inputs", inputs]
        for budget in (30, 120):
            result = onnxprof_json("tune", model, *flags, "--budget", budget)
            announced = any("too short to try anything" in note for note in result["notes"])
            call_ms = result["cases"][0]["latency_ms"]
            figure = f"{result['seconds']:.1f} s, with calls of {call_ms:.3g} ms"
            met = result["seconds"] <= 1.1 * budget or announced
            check(f"{name}, within 10% of {budget} s", figure + announced * ", announced", met)
            print("        ", result["findings"][0])
            print_trials(result)
            if budget == 120 and "MiniLM" in name:
                _check_coverage(result["fixes"])


def _check_coverage(trials):
    precision_fixes = {key for key, fix in FIXES.items() if precision_of(fix)}
    precision_fixes |= {f"{key}_mixed" for key in precision_fixes}
    untried = {row["fix"] for row in trials if row["reason"] == "--budget ran out"}
    precisions = {row["fix"] for row in trials if row["status"] != "not tried"} & precision_fixes
    check(
        "  exact fixes and settings left untried",
        sorted(untried - precision_fixes),
        untried <= precision_fixes,
    )
    check("  precisions tried, from 3", sorted(precisions), len(precisions) >= 3)


def coverage():
    """Six published models of 5 to 500 ms a call, on an idle machine and beside a busy process."""
    for name in COVERED:
        for others in ((), (STEADY,)):
            with beside(*others):
                result = onnxprof_json("tune", *STUDIED[name](), "--goal=latency", "--budget=60")
            tried = [row for row in result["fixes"] if row["status"] != "not tried"]
            left = [row["fix"] for row in result["fixes"] if "ran out" in (row["reason"] or "")]
            left += [row["fix"] for row in tried if "of time" in (row["reason"] or "")]
            figure = (
                f"{left}, of {len(tried)} in {result['seconds']:.0f} s; {result['findings'][0]}"
            )
            check(f"{name}{', busy' * len(others)}: exact changes left untried", figure, not left)


def beside_bursts():
    model, precisions = exported("resnet18"), []
    with beside(BURSTS):
        for _ in range(10):
            result = onnxprof_json("tune", model, "--goal=latency", "--max-error=0.1")
            precisions.append((result.get("best") or {}).get("precision"))
            print(f"        {result['seconds']:.0f} s:", result["findings"][0], flush=True)
    count = precisions.count("int8")
    check("searches beside bursts that hand back int8, from 9 of 10", count, count >= 9)


if __name__ == "__main__":
    run([budgets, coverage, beside_bursts])
