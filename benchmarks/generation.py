"""Generation on published decoders, against their exporters' own libraries and bare loops."""

import functools
import json
import runpy
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np
from harness import SCRATCH, bare_session, check, interleaved_with, onnxprof_json, run
from onnxruntime import OrtValue
from published import apps, genai, genai_export, optimum_export, sentences, tokenized

from onnxprof.commands.profile import profile
from onnxprof.results.settings import make_settings

SMOL, T5 = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"
COUNT, THREADS, LIMIT = 64, 2, 0.05


def texts(repository, count, start=0, lead=""):
    paragraphs = [lead + " ".join(sentences(4, start + 4 * i)) for i in range(count)]
    return tokenized(
        repository, paragraphs, SCRATCH / f"{Path(repository).name}-{start}-{count}", ["input_ids"]
    )


def own_library(library, folder, ids):
    job = json.dumps([library, str(folder), ids[0].tolist(), COUNT, THREADS])
    command = [
        genai() if library == "genai" else apps(),
        Path(__file__).parent / "apps/generate.py",
        job,
    ]
    return json.loads(
        subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1]
    )


def bare_loop(decoder, ids, encoder=None, shared=False):
    """The time to the first token in ms and the tokens a second after it, in a second call."""
    generations = [generate(decoder, ids, encoder, shared, count) for count in (4, COUNT)]
    time.sleep(0.1)
    return generations[1]


def generate(decoder, ids, encoder, shared, count):
    inputs, outputs = decoder.get_inputs(), [output.name for output in decoder.get_outputs()]
    names, stamps, length = [x.name for x in inputs], [time.perf_counter()], 0
    feed = {x.name: np.zeros((1, x.shape[1], 0, 64), "f") for x in inputs if "past" in x.name}
    if encoder:
        feed["encoder_attention_mask"] = mask = np.ones_like(ids)
        (feed["encoder_hidden_states"],) = encoder.run(
            None, {"input_ids": ids, "attention_mask": mask}
        )
        ids = np.array([[0]])
    if shared:
        binding = decoder.io_binding()
        binding.bind_output("logits")
        for name in feed:
            buffer = OrtValue.ortvalue_from_numpy(np.zeros((1, 3, ids.size + count, 64), "f"))
            binding.bind_ortvalue_input(name, buffer)
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), buffer)
    for step in range(count):
        feed["position_ids"] = np.arange(length, length := length + ids.shape[1])[None]
        feed |= {
            "input_ids": ids,
            "attention_mask": np.ones((1, length), int),
            "use_cache_branch": np.array([step > 0]),
        }
        if shared:
            for name in (name for name in names if "past" not in name):
                binding.bind_cpu_input(name, feed[name])
            binding.bind_output("logits")
            decoder.run_with_iobinding(binding)
            logits, cache = binding.get_outputs()[0].numpy(), []
        else:
            logits, *cache = decoder.run(None, {name: feed[name] for name in names})
        for name, value in zip(outputs[1:], cache, strict=False):
            if not step or "encoder" not in name:
                feed[name.replace("present", "past_key_values")] = value
        ids = logits[:, -1:].argmax(-1)
        stamps.append(time.perf_counter())
    return (stamps[1] - stamps[0]) * 1e3, (count - 1) / (stamps[-1] - stamps[1])


def exporters():
    t5 = optimum_export(T5)
    for library, name, folder, files in (
        ("ORTModelForCausalLM", SMOL, optimum_export(SMOL), ["model"]),
        ("genai", SMOL, genai_export(SMOL), ["model"]),
        ("ORTModelForSeq2SeqLM", T5, t5, ["decoder_model_merged", "encoder_model"]),
    ):
        prompts = texts(name, 1, lead="translate English to German: " * (name == T5))
        ids = np.load(prompts / "0.npz")["input_ids"]
        decoder, *encoder = (bare_session(folder / f"{stem}.onnx", THREADS) for stem in files)
        settings = make_settings(
            {"generate": COUNT, "inputs": prompts, "threads": THREADS, "runs": 10}
        )
        result, bare = interleaved_with(
            functools.partial(bare_loop, decoder, ids, *encoder, shared=library == "genai"),
            profile,
            [folder],
            settings,
        )
        expected, _ = own_library(library, folder, ids)
        tokens = list(result.steps["token"])
        check(
            f"{folder.name}: tokens equal {library}'s",
            f"{len(expected)} tokens",
            tokens[: len(expected)] == expected,
        )
        for column, bare_values in zip(
            ("first_token_ms", "tokens_per_s"), zip(*bare, strict=True), strict=True
        ):
            ratio = (figure := result.cases[column][0]) / statistics.median(bare_values)
            check(
                f"  {column} over a bare loop's",
                f"{figure:.1f}, {ratio:.3f}",
                abs(ratio - 1) <= 0.1,
            )


def tuning():
    folder, seen, unseen = optimum_export(SMOL), texts(SMOL, 32), texts(SMOL, 32, 200)
    result = onnxprof_json(
        "tune", folder, "--generate", COUNT, "--inputs", seen, "--max-error", LIMIT
    )
    print(*result["findings"], f"in {result['seconds']:.0f} s", sep="\n")
    for row in result["fixes"]:
        print(
            "        ", *(row[key] for key in ("fix", "status", "ratio", "output_error", "reason"))
        )
    best = runpy.run_path(f"{result['folder']}/best.py")["session"]()
    original = bare_session(folder / "model.onnx", THREADS)
    prompts = [np.load(file)["input_ids"] for file in sorted(unseen.iterdir())]
    shared = "shared_cache" in result["best"]["fixes"]
    rates = [
        [bare_loop(s, prompts[0], None, shared and s is best)[1] for s in (original, best)]
        for _ in range(7)
    ]
    gain = statistics.median(after / before for before, after in rates)
    check(
        "tokens a second over fp32's in bare loops, from 2.5",
        f"{gain:.2f}, {np.median(rates, axis=0).round(1)}",
        gain >= 2.5,
    )

    def top(session, ids):
        feed = {x.name: np.zeros((1, 3, 0, 64), "f") for x in session.get_inputs()}
        feed |= {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
        }
        return session.run(["logits"], feed)[0][0].argmax(-1)

    same = np.concatenate([top(original, ids) == top(best, ids) for ids in prompts]).mean()
    check("top-1 agreement on unseen text, from 95%", f"{same:.1%}", same >= 0.95)
    for precision in ("fp32", "int4"):
        _, rate = own_library("genai", genai_export(SMOL, precision), prompts[0])
        print(f"onnxruntime-genai in {precision}: {rate:.1f} tokens/s")


if __name__ == "__main__":
    run([exporters, tuning])
