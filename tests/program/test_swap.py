"""best.py, in programs that run in processes of their own."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnxruntime as ort
import pytest

import onnxprof
from onnxprof.measure.session_config import SessionConfig
from onnxprof.program.handing_over import HEADING, Swap, best_module, launch_line, original_of
from onnxprof.program.spoiling import spoiled
from onnxprof.rules.converters import has_wide_accumulators
from onnxprof.sources.zoo import sha256
from tests import graphs
from tests.recorder.programs import program
from tests.rules.fixing import MACHINE, normal

# The stand-in for a winner has a description, which shows which model ran.
WHICH = "which = lambda s: 'winner' if s.get_modelmeta().description else 'original'\n"


def handed_over(code, options=None, **fields):
    app = program(WHICH + code)
    (winner := graphs.mlp(width=8, rows="rows")).doc_string = "winner"
    Path("out/best-models").mkdir(parents=True)
    graphs.save(winner, Path("out/best-models/best.onnx"))
    original = original_of("mlp", Path("mlp.onnx"), True, sha256(Path("mlp.onnx")))
    plain = SessionConfig(Path())
    swap = Swap(original, plain, plain, "best-models/best.onnx").with_options(options or {})
    Path("out/best.py").write_text(best_module(HEADING, [replace(swap, **fields)]))
    return app


def ran(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr.splitlines()


@pytest.mark.parametrize(
    "words",
    [
        ["out/best.py", "app.py"],
        ["out/best.py", "-m", "app"],
        ["out/best.py", "--", sys.executable, "app.py"],
    ],
)
def test_a_model_is_known_by_its_content_in_every_process(words):
    handed_over("""
import multiprocessing, shutil, subprocess
def child():
    print(which(opened("copy.bin")), flush=True)
if __name__ == "__main__":
    shutil.copy("mlp.onnx", "copy.bin")
    s = opened()
    s.set_providers(["CPUExecutionProvider"])
    print(which(s), s._model_path, which(opened(open("mlp.onnx", "rb").read())))
    print(sys.argv[1:], flush=True)
    (process := multiprocessing.get_context("spawn").Process(target=child)).start(), process.join()
    subprocess.run([sys.executable, "-c", "import app; app.child()"], check=True)
    print("onnxprof" in sys.modules)
""")
    assert ran(*words, "a") == ("winner mlp.onnx winner ['a'] winner winner False".split(), [])


def test_apply_keeps_the_programs_options_and_leaves_them_as_they_were():
    handed_over(
        """
options = ort.SessionOptions()
options.intra_op_num_threads = 2
options.enable_cpu_mem_arena = options.enable_mem_pattern = False
options.add_session_config_entry("a.b", "c")
options.add_free_dimension_override_by_name("rows", 3)
sys.path.append("out")
import best
best.apply(), best.apply(), os.chdir("out")
s = ort.InferenceSession("../mlp.onnx", options, ["CPUExecutionProvider"])
live = s.get_session_options()
print(which(s), live.intra_op_num_threads, options.intra_op_num_threads, live.enable_mem_pattern)
print(live.enable_cpu_mem_arena, live.get_session_config_entry("a.b"), s.get_inputs()[0].shape[0])
""",
        {"intra_op_num_threads": "1"},
    )
    assert ran("app.py") == ("winner 1 2 False False c 3".split(), [])


def test_the_winner_of_a_single_model_is_swapped_in_too():
    program("print(opened().get_session_options().enable_mem_pattern)")
    onnxprof.tune("mlp.onnx", goal="latency", fix="no_memory_pattern", runs=2, out="out")
    assert ran("out/best.py", "app.py") == (["False"], [])


TWICE = """
import subprocess
print(which(opened()), which(opened()), flush=True)
sys.argv[1:] or subprocess.run([sys.executable, "app.py", "child"])
"""


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda: graphs.save(graphs.mlp(width=8, rows="n"), Path("mlp.onnx")), "not the model"),
        (lambda: Path("out/best-models/best.onnx").write_text("no"), "cannot be used here"),
        (lambda: Path("out/best-models/best.onnx").unlink(), "cannot be used here"),
    ],
)
def test_a_changed_model_or_a_winner_that_cannot_run_gets_the_original_and_one_warning(
    damage, said
):
    handed_over(TWICE)
    damage()
    printed, (warning,) = ran("out/best.py", "app.py")
    assert printed == ["original"] * 4 and said in warning


def test_full_range_int8_is_only_used_where_its_sums_do_not_overflow():
    handed_over(TWICE, needs_wide_sums=True)
    printed, warnings = ran("out/best.py", "app.py")
    narrow = "avx2" in MACHINE.instruction_sets and not has_wide_accumulators(
        MACHINE.instruction_sets
    )
    assert (printed, len(warnings)) == ((["original"] * 4, 1) if narrow else (["winner"] * 4, 0))


def test_a_winner_is_never_saved_as_the_programs_optimised_model():
    handed_over("""
options = ort.SessionOptions()
options.optimized_model_filepath, options.log_severity_level = "saved.onnx", 3
print(which(ort.InferenceSession("mlp.onnx", options, ["CPUExecutionProvider"])))
""")
    printed, (warning,) = ran("out/best.py", "app.py")
    assert printed == ["original"] and "saves the model" in warning


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("python app.py -x", "python o/best.py app.py -x"),
        ("env/python3 -u -X dev -m app", "env/python3 -u -X dev o/best.py -m app"),
        ("python -c pass", "python o/best.py -- python -c pass"),
        ("uv run app.py", "python o/best.py -- uv run app.py"),
    ],
)
def test_the_line_that_runs_a_program_with_its_winners(command, line):
    assert launch_line(command.split(), Path("o/best.py")) == line


@pytest.mark.parametrize(
    "value", [normal(1, 2), normal(1, 1), normal(3, 9) > 9, normal(5, 4).argsort()]
)
def test_a_spoiled_output_keeps_its_form_and_loses_its_values(value):
    (after,) = spoiled([value])
    assert (after.shape, after.dtype) == (value.shape, value.dtype) and (after != value).any()
    (bound,) = spoiled([ort.OrtValue.ortvalue_from_numpy(value.copy())])
    assert (bound.numpy() != value).any()
