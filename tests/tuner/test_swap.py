"""best.py, in programs that run in processes of their own."""

import json
import os
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

import onnxprof
from onnxprof.commands import tune
from onnxprof.errors import InputError
from onnxprof.inputs.sources.zoo import sha256
from onnxprof.passes.quantization.converters import has_wide_accumulators
from onnxprof.results.case import Case
from onnxprof.results.settings import Settings
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.session_config import SessionConfig, config_for
from onnxprof.tuner.program.export import HEADING, Swap, best_module, original_of, write_site
from tests import graphs
from tests.passes.fixing import MACHINE
from tests.runtime.programs import program

pytestmark = pytest.mark.usefixtures("no_report")

# The stand-in for a winner has a description, which shows which model ran.
WHICH = "which = lambda s: 'winner' if s.get_modelmeta().description else 'original'\n"


def saved_winner(code, options=None, **fields):
    app = program(WHICH + code)
    (winner := graphs.mlp(width=8, rows="rows")).doc_string = "winner"
    Path("out/best-models").mkdir(parents=True)
    graphs.save(winner, Path("out/best-models/best.onnx"))
    original = original_of("mlp", Path("mlp.onnx"), True, sha256(Path("mlp.onnx")))
    plain = SessionConfig(Path())
    swap = Swap(original, plain, plain, "best-models/best.onnx").with_options(options or {})
    Path("out/best.py").write_text(best_module(HEADING, [replace(swap, **fields)], (), Path("out")))
    return app


def ran(*words):
    done = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.split(), done.stderr.splitlines()


@pytest.mark.e2e
@pytest.mark.parametrize(
    "words",
    [
        ["out/best.py", "app.py"],
        ["out/best.py", "-m", "app"],
        ["out/best.py", "--", sys.executable, "app.py"],
    ],
)
def test_a_model_is_known_by_its_content_in_every_process(words):
    saved_winner("""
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
    saved_winner(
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


BRIEFLY = {"goal": "latency", "fix": "no_memory_pattern", "runs": 2, "warmup": 0, "out": "out"}


@pytest.mark.e2e
def test_the_winner_of_a_single_model_is_swapped_in_too():
    program("print(opened().get_session_options().enable_mem_pattern)")
    onnxprof.tune("mlp.onnx", **BRIEFLY)
    assert ran("out/best.py", "app.py") == (["False"], [])


def loaded_best():
    """Return the live variables of best.py."""
    return runpy.run_path("out/best.py")["apply"].__globals__


def flip_last_byte(path):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def save_with_external_weights(model, path):
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)


@pytest.mark.e2e
@pytest.mark.parametrize("file", ["mlp.onnx", "weights"])
def test_no_winner_is_exported_if_the_model_changed_during_the_search(file, monkeypatch):
    save_with_external_weights(graphs.mlp(), "mlp.onnx")
    search = tune.tune_model
    monkeypatch.setattr(tune, "tune_model", lambda *args: (search(*args), flip_last_byte(file))[0])
    with pytest.raises(InputError, match=f"{file} changed while it was being tuned"):
        onnxprof.tune("mlp.onnx", threads=1, **BRIEFLY)
    assert not Path("out/best.py").exists()


@pytest.mark.e2e
def test_session_refuses_a_changed_original_and_names_a_missing_secret(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    monkeypatch.delenv("MY_TOKEN", raising=False)
    save_with_external_weights(graphs.mlp(), "mlp.onnx")
    secrets = {"env": {"MY_TOKEN": "hunter2"}, "session_option": {"my.auth_key": "hunter2"}}
    best = onnxprof.tune("mlp.onnx", threads=1, **secrets, **BRIEFLY).best
    code = Path("out/best.py").read_text() + best["python"] + json.dumps(best["settings"])
    assert "hunter2" not in code and str(Path.home()) not in code
    session = loaded_best()["session"]
    with pytest.raises(RuntimeError, match="MY_TOKEN in the environment") as raised:
        session()
    assert "environment variable ONNXPROF_MY_AUTH_KEY" in str(raised.value.__cause__)
    monkeypatch.setenv("ONNXPROF_MY_AUTH_KEY", "mine")
    assert session().get_session_options().get_session_config_entry("my.auth_key") == "mine"
    flip_last_byte("weights")
    with pytest.raises(RuntimeError, match="weights has changed since it was tuned"):
        session()


@pytest.mark.e2e
def test_session_refuses_a_changed_winner():
    onnxprof.tune(graphs.mlp(), threads=1, **BRIEFLY)
    graphs.save(graphs.mlp(["other"]), Path("out/best.onnx"))
    with pytest.raises(RuntimeError, match=r"best\.onnx has changed since it was tuned"):
        loaded_best()["session"]()


@pytest.mark.e2e
def test_a_secret_option_is_real_in_validation_and_comes_from_the_environment_afterwards(
    monkeypatch,
):
    code = "print(which(s := opened()), s.get_session_options().logid or 'none')"
    saved_winner(code, options := {"logid": "https://me:hunter2@example.invalid"})
    assert "hunter2" not in Path("out/best.py").read_text()
    printed, (warning,) = ran("out/best.py", "app.py")
    assert printed == ["original", "none"] and "environment variable ONNXPROF_LOGID" in warning
    original = original_of("mlp", Path("mlp.onnx"), True, sha256(Path("mlp.onnx")))
    swap = Swap(original, SessionConfig(Path()), SessionConfig(Path())).with_options(options)
    (site := Path("site").absolute()).mkdir()
    write_site([swap], (), site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert ran("app.py")[0][1] == options["logid"] and (site / "swapped-0").exists()


def pretend_to_have(cores, monkeypatch):
    """Only Linux lets a process see another number of cores. Each of these is its own sibling."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(9000, 9000 + cores))
    read = Path.read_text
    monkeypatch.setattr(
        Path, "read_text", lambda path, **more: "" if "cgroup" in path.parts else read(path, **more)
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.e2e
@pytest.mark.parametrize("threads", [None, 1])
def test_session_keeps_a_thread_count_on_another_machine_only_if_the_user_fixed_it(
    threads, mlp_file, monkeypatch
):
    pretend_to_have(1, monkeypatch)
    snippet = onnxprof.tune(mlp_file, threads=threads, **BRIEFLY).best["python"]
    for cores in (1, 3):
        pretend_to_have(cores, monkeypatch)
        live = loaded_best()["session"]().get_session_options()
        exec(snippet, names := {})
        found = live.intra_op_num_threads, names["options"].intra_op_num_threads
        assert found == ((1, 1) if threads or cores == 1 else (3, 0))


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize(("fields", "threads"), [({}, "2"), ({"fixed_threads": True}, "1")])
def test_a_program_keeps_its_own_thread_count_on_another_machine(fields, threads, monkeypatch):
    pretend_to_have(999, monkeypatch)
    code = "print(which(s := opened(threads=2)), s.get_session_options().intra_op_num_threads)"
    saved_winner(code, {"intra_op_num_threads": "1"}, **fields)
    assert ran("out/best.py", "app.py") == (["winner", threads], [])


def providers_given(asked, before, after):
    """Return the providers with which best.py opens a session, as names and options."""
    saved_winner("", before=before, after=after)
    best = loaded_best()
    given = {"providers": asked, "provider_options": None}
    return best["_tuned"](ort, None, ort.SessionOptions(), best["WINNERS"][0], given)["providers"]


CPU, CUDA, TRT, OPENVINO = (
    provider_named(name).full_name for name in ("cpu", "cuda", "trt", "openvino")
)
PLACED = {"device_id": "1", "user_compute_stream": "4096"}


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(
    ("asked", "before", "after", "expected"),
    [
        ([(CUDA, PLACED), CPU], CUDA, TRT, [(TRT, PLACED), (CUDA, PLACED), (CPU, {})]),
        ([(CUDA, PLACED), CPU], CPU, TRT, [(TRT, PLACED), (CUDA, PLACED), (CPU, {})]),
        ([(CUDA, PLACED), CPU], CUDA, CPU, [(CPU, {}), (CUDA, PLACED)]),
        ([TRT, CUDA], CPU, CUDA, [(TRT, {}), (CUDA, {})]),
        ([CUDA, CPU], CPU, OPENVINO, [(CUDA, {}), (OPENVINO, {}), (CPU, {})]),
        (None, CPU, TRT, [(TRT, {}), (CUDA, {})]),
    ],
)
def test_a_tuned_provider_goes_before_the_one_that_it_replaces(asked, before, after, expected):
    configs = (SessionConfig(Path(), provider_named(name, [name])) for name in (before, after))
    assert providers_given(asked, *configs) == expected


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_options_in_json_are_merged_key_by_key():
    before, after = (
        config_for(Case("", OPENVINO, threads=count), Path(), Settings(), [OPENVINO])
        for count in (2, 1)
    )
    own = {"load_config": '{"CPU": {"NUM_STREAMS": "2"}}'}
    ((_, options),) = providers_given([(OPENVINO, own)], before, after)
    expected = {"NUM_STREAMS": "2", "INFERENCE_NUM_THREADS": "1"}
    assert json.loads(options["load_config"]) == {"CPU": expected}


def test_each_set_of_weights_gets_a_compile_cache_of_its_own():
    program("")
    original = original_of("mlp", Path("mlp.onnx"), True, sha256(Path("mlp.onnx")))
    config = config_for(Case("", TRT), Path(), Settings(), ())
    Path("out").mkdir()
    save_with_external_weights(graphs.mlp(), "out/best.onnx")
    folders = []
    for _ in range(3):
        swap = Swap(original, config, config, "best.onnx")
        Path("out/best.py").write_text(best_module(HEADING, [swap], (), Path("out")))
        tuned = loaded_best()["_tune_1"](ort, None)
        folders.append(Path(tuned["provider_options"]["trt_engine_cache_path"]))
        flip_last_byte("out/weights")
    assert folders[0] == folders[2] != folders[1] and folders[1].is_dir()


TWICE = """
import subprocess
print(which(opened()), which(opened()), flush=True)
sys.argv[1:] or subprocess.run([sys.executable, "app.py", "child"])
"""


@pytest.mark.e2e
@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda: graphs.save(graphs.mlp(width=8, rows="n"), Path("mlp.onnx")), "not the model"),
        (lambda: graphs.save(graphs.mlp(), Path("out/best-models/best.onnx")), "has changed"),
        (lambda: Path("out/best-models/best.onnx").unlink(), "is missing"),
    ],
)
def test_a_changed_model_or_a_winner_that_cannot_run_gets_the_original_and_one_warning(
    damage, said
):
    saved_winner(TWICE)
    damage()
    printed, (warning,) = ran("out/best.py", "app.py")
    assert printed == ["original"] * 4 and said in warning


@pytest.mark.e2e
def test_full_range_int8_is_only_used_where_its_sums_do_not_overflow():
    saved_winner(TWICE, needs_wide_sums=True)
    printed, warnings = ran("out/best.py", "app.py")
    narrow = "avx2" in MACHINE.instruction_sets and not has_wide_accumulators(
        MACHINE.instruction_sets
    )
    assert (printed, len(warnings)) == ((["original"] * 4, 1) if narrow else (["winner"] * 4, 0))


def test_a_winner_is_never_saved_as_the_programs_optimized_model_file():
    saved_winner("""
options = ort.SessionOptions()
options.optimized_model_filepath, options.log_severity_level = "saved.onnx", 3
print(which(ort.InferenceSession("mlp.onnx", options, ["CPUExecutionProvider"])))
""")
    printed, (warning,) = ran("out/best.py", "app.py")
    assert printed == ["original"] and "saves the model" in warning
