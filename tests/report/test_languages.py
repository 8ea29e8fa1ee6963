"""The code that opens a winner in other languages."""

import html
import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import onnxprof
from onnxprof.cli import main
from onnxprof.report.languages import snippets
from onnxprof.results.migrations import migrated
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.session_config import SessionConfig
from tests import graphs
from tests.passes.fixing import run
from tests.running import FIXTURES, need

CONFIG = SessionConfig(
    Path('my "best" \\ modèl.onnx'),
    session_options={
        "intra_op_num_threads": "1",
        "inter_op_num_threads": "1",
        "graph_optimization_level": "ORT_ENABLE_EXTENDED",
        "execution_mode": "ORT_SEQUENTIAL",
        "enable_cpu_mem_arena": "0",
        "enable_mem_pattern": "1",
        "enable_mem_reuse": "0",
        "session.intra_op.allow_spinning": "0",
    },
).with_sizes({"rows": 3})


@pytest.mark.e2e
def test_a_result_has_its_winners_settings_as_data_and_as_code(mlp_file):
    result = onnxprof.tune(mlp_file, goal="latency", fix="no_arena", threads=1, runs=2, out="out")
    settings = json.loads(Path("out/best.json").read_text())["settings"]
    assert settings == result.best["settings"] and settings["model"] == str(mlp_file)
    assert settings["session_options"]["enable_cpu_mem_arena"] == "0"
    page = html.unescape(Path("out/report.html").read_text())
    assert [name for name, code in snippets(settings).items() if code in page] == [
        "C++",
        "C#",
        "Java",
        "JavaScript",
    ]


def test_what_a_language_cannot_set_is_said():
    plugin = replace(CONFIG, provider=provider_named("openvino"), env={"A": "b\n"})
    for code in snippets(plugin.as_data()).values():
        comments = [line for line in code.splitlines() if line.startswith("//")]
        for word in ("enable_mem_reuse=0", "OpenVINOExecutionProvider", "A=b"):
            assert any(word in line for line in comments)


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_no_language_turns_on_a_cuda_graph_or_a_compile_cache(provider):
    record = provider_named(provider)
    options = {record.replay_option: "1", "device_id": "1"} | record.cache_paths("engines")
    settings = replace(CONFIG, provider=record, provider_options=options).as_data()
    assert settings["provider_options"] == {"device_id": "1"}
    # Some files of format version 2 have them among the other options.
    document = json.loads((FIXTURES / "format-2/tune-limits.json").read_text())
    document["search"]["settings"] = settings | {"provider_options": options}
    del document["search"]["settings"]["io_binding_options"]
    for saved in (settings, migrated(document)["result"]["settings"]):
        for code in snippets(saved).values():
            statements = " ".join(line for line in code.splitlines() if line[:2] != "//")
            assert "cuda_graph" not in statements and "engines" not in statements
            assert "I/O binding" in code


def test_every_language_keeps_tensorrts_fallback_to_cuda():
    config = replace(CONFIG, provider=provider_named("tensorrt"), provider_options={})
    for code in snippets(config.as_data()).values():
        statements = " ".join(line for line in code.lower().splitlines() if line[:2] != "//")
        assert "cuda" in statements.rpartition("tensorrt")[2]
    second = snippets(replace(config, provider_options={"device_id": "1"}).as_data())
    assert [second[name].count('"device_id"') for name in ("C++", "C#", "Java")] == [2, 2, 2]
    assert "and then CUDAExecutionProvider" in second["JavaScript"]


def private_config():
    """A config with a secret and a home path in each kind of place."""
    return replace(
        CONFIG,
        model=Path.home() / CONFIG.model,
        session_options={**CONFIG.session_options, "my.auth_key": "hunter2"},
        provider_options={"api_key": "hunter2", "paths": f"/lib:{Path.home()}/lib"},
        custom_ops=(str(Path.home() / "ops.so"),),
        env={"HF_TOKEN": "hunter2"},
    )


def test_no_language_holds_a_secret_or_the_home_folder_or_pins_tuned_threads(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    for code in snippets(
        replace(private_config(), provider=provider_named("cuda")).as_data(4)
    ).values():
        assert "hunter2" not in code and "alice" not in code
        (threads,) = [line for line in code.splitlines() if "intraop" in line.lower()]
        assert threads.startswith("if (") and " == 4) " in threads


@pytest.fixture
def node(tmp_path):
    npm = need(shutil.which("npm"), "Node.js")
    # Its install script only fetches the libraries for CUDA.
    install = [
        npm,
        "install",
        "--silent",
        "--ignore-scripts",
        "--prefix",
        tmp_path,
        "onnxruntime-node",
    ]
    subprocess.run(install, check=True)

    def node(code):
        Path("app.mjs").write_text(code, encoding="utf-8")
        return subprocess.run(["node", "app.mjs"], capture_output=True, text=True, check=False)

    return node


CALL = """
const x = new ort.Tensor(new Float32Array(24).fill(1), [3, 8]);
console.log(JSON.stringify([...Object.values(await session.run({ x }))[0].data]));
"""


def test_the_javascript_runs_and_its_trace_can_be_read(node, capsys, monkeypatch):
    graphs.save(model := graphs.mlp(width=8, rows="rows"), CONFIG.model)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    code = snippets(private_config().as_data(2))["JavaScript"]
    assert "Set the environment variable ONNXPROF_MY_AUTH_KEY" in node(code).stderr
    monkeypatch.setenv("ONNXPROF_MY_AUTH_KEY", "hunter2")
    traced = code.replace("{ extra", '{ enableProfiling: true, profileFilePrefix: "trace", extra')
    done = node(f"{traced}{CALL}session.endProfiling();")
    (expected,) = run(model, {"x": np.ones((3, 8), "f")})
    assert json.loads(done.stdout or "0") == pytest.approx(expected.ravel(), abs=1e-5), done.stderr
    assert (
        main(["report", str(next(Path().glob("trace*.json"))), "--model", str(CONFIG.model)]) == 0
    )
    assert "first" in capsys.readouterr().out
    # This entry makes the runtime refuse an ONNX file, which shows that entries reach it.
    refusing = replace(CONFIG, session_options={"session.load_model_format": "ORT"})
    assert node(snippets(refusing.as_data())["JavaScript"]).returncode
    assert main(["run", "--", "node", "app.mjs"]) == 1
    assert "other-languages.md" in capsys.readouterr().err


@pytest.fixture
def headers(tmp_path):
    need(shutil.which("g++") and shutil.which("micromamba"), "g++ and micromamba")
    create = "micromamba create --quiet --yes --no-deps -c conda-forge --prefix".split()
    subprocess.run([*create, tmp_path / "cpp", "onnxruntime-cpp=*=*cpu*"], check=True)
    return next(tmp_path.rglob("onnxruntime_cxx_api.h")).parent


def test_the_cpp_compiles(headers, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    options = {"device_id": "0", "other": "1"}
    configs = [
        replace(
            CONFIG, provider=provider_named(name), provider_options=options, custom_ops=("ops.so",)
        )
        for name in ("cpu", "cuda", "tensorrt", "coreml")
    ]
    configs.append(replace(private_config(), provider=provider_named("cuda")))
    configs += [replace(configs[1], provider_options=few) for few in ({}, {"device_id": "1"})]
    functions = [
        f"void open{index}() {{\n{snippets(config.as_data(2))['C++']}\n}}"
        for index, config in enumerate(configs)
    ]
    names = ("onnxruntime_cxx_api.h", "cstdlib", "filesystem", "thread")
    includes = [f"#include <{name}>" for name in names]
    Path("app.cc").write_text("\n".join([*includes, *functions]), encoding="utf-8")
    subprocess.run(["g++", "-std=c++17", "-fsyntax-only", f"-I{headers}", "app.cc"], check=True)
