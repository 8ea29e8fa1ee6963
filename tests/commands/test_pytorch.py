"""PyTorch as a provider. Each of its workers takes seconds to start, so these share their runs."""

from pathlib import Path

import pytest

import onnxprof
from onnxprof.cli import main
from onnxprof.results.case import Case
from onnxprof.results.settings import Settings
from onnxprof.runtime.session_config import config_for
from onnxprof.runtime.timers.clocks import FIRST_STRETCH, ClockTimer, ModuleClocks
from onnxprof.runtime.workers.process import WorkerProcess
from tests.running import text_of
from tests.runtime.injection import inject_latency, skip_peaks

pytestmark = pytest.mark.extra
BRIEFLY = {"threads": 1, "runs": 12, "warmup": 1}


def planted():
    """A module whose class cannot be imported, which works in place, and calls one part twice."""
    import torch

    class Block(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.up, self.down = torch.nn.Linear(64, width), torch.nn.Linear(width, 64)

        def forward(self, x):
            return x + self.down(self.up(x).relu())

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.costly, self.last = Block(64), Block(4096), Block(64)

        def forward(self, x):
            x.mul_(2)
            return self.last(self.twice(self.costly(self.twice(x))))

    return Net(), torch.randn(2, 128, 64)


@pytest.fixture
def planted_times(monkeypatch):
    """Every clock reads 10 µs, except for 5 ms in the wide layer of `costly`."""
    run = ClockTimer._run

    def planted_readings(timer, *arguments):
        readings = run(timer, *arguments)["typical"]
        if isinstance(timer, ModuleClocks):
            timer._clock_us = 1
            # The stretches are: Net, five in `twice`, Net, `costly` itself, and then its `up`.
            wide = [FIRST_STRETCH + 8]
        else:
            outputs = {n: timer._kernels[at].outputs for n, at in timer._kernel_after.items()}
            wide = [number for number, [(_, shape)] in outputs.items() if 4096 in shape]
        us = [
            5000 if number in wide else 10 * count
            for number, count in enumerate(readings["counts"])
        ]
        return {"typical": {"us": us, "counts": readings["counts"]}, "quickest": None}

    monkeypatch.setattr(ClockTimer, "_run", planted_readings)


@pytest.mark.e2e
def test_a_planted_cost_has_its_modules_name_on_both_sides(planted_times, monkeypatch):
    inject_latency(monkeypatch, lambda config: 20)
    skip_peaks(monkeypatch)
    module, example = planted()
    options = {"provider": ["cpu", "torch"], "batch": 3, **BRIEFLY}
    result = onnxprof.profile(module, example_inputs=example, out="out", **options)
    cases = result.cases.set_index("provider")
    assert list(cases["status"]) == ["ok", "ok"]
    assert cases["macs"]["torch"] == cases["macs"]["cpu"] == 3 * 128 * 2 * 64 * (4096 + 3 * 64)
    assert cases["output_error"]["torch"] < 1e-5
    assert cases["raw_kernels_ms"]["torch"] > cases["kernels_ms"]["torch"]
    for case in cases["case"]:
        modules = result.modules[result.modules["case"] == case].query("depth == 1")
        assert modules["module"].iloc[0] == "costly"
        assert {"twice", "last"} <= set(modules["module"])
    text = text_of(onnxprof.load("out"))
    assert (
        "Time per module, ONNX Runtime (cpu) and PyTorch (eager)" in text and "PyTorch 2." in text
    )
    assert "WARNING" not in text


@pytest.mark.slow
def test_a_comparison_shows_an_export_that_only_holds_for_its_example():
    import torch

    class Wrong(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y if torch.compiler.is_exporting() or x.shape[0] < 5 else -y

    options = {"provider": ["torch", "cpu"], "batch": 5, **BRIEFLY}
    result = onnxprof.compare(Wrong(8, 8), example_inputs=torch.randn(2, 8), **options)
    assert result.comparison["output_error"][0] == pytest.approx(2)
    assert result.comparison["ratio"][0] > 0
    assert "the export does not compute the same" in text_of(result)


@pytest.mark.slow
def test_tune_states_its_gain_over_pytorch():
    module, example = planted()
    result = onnxprof.tune(module, example_inputs=example, goal="latency", budget=70, out="out")
    assert result.best
    text = text_of(onnxprof.load("out"))
    assert "as fast as PyTorch (torch) with" in text and "In that benchmark, a call took" in text


@pytest.mark.slow
def test_compiling_counts_as_loading(monkeypatch):
    ask = WorkerProcess.ask

    def after_an_hour_of_compiling(worker, method, wait_s=None, **arguments):
        """The first worker leaves its compile time in the cache, and all workers report that."""
        pytorch = arguments["config"]["pytorch"] if method == "load" else None
        if pytorch and pytorch["compile_cache"]:
            Path(pytorch["compile_cache"]).mkdir(exist_ok=True)
            Path(pytorch["compile_cache"], "compile_ms").write_text("3600000")
        return ask(worker, method, wait_s, **arguments)

    monkeypatch.setattr(WorkerProcess, "ask", after_an_hour_of_compiling)
    module, example = planted()
    providers = ["torch", "torch-compile"]
    result = onnxprof.profile(module, example_inputs=example, provider=providers, **BRIEFLY)
    plain, compiled = result.cases.itertuples()
    assert compiled.status == "ok" and compiled.output_error < 1e-5
    assert compiled.load_ms > 3_600_000 > plain.load_ms
    assert "Its load time is the time that torch.compile took" in text_of(result)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("mlp.onnx --provider cpu torch", "mlp.onnx has none. Give a torchvision name"),
        ("compare mlp.onnx --provider cpu torch-compile", "mlp.onnx has none"),
        ("tune mlp.onnx --provider torch", "mlp.onnx has none"),
        ("ops conv-resnet50 --provider torch", "is for profiling, comparing or tuning"),
        ("resnet18 --provider torch --generate 4", "neither --python nor --generate"),
    ],
)
def test_what_has_no_module_is_refused(mlp_file, command, message, capsys):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err


def test_a_build_without_cuda_is_not_sent_to_the_gpu(monkeypatch):
    import torch

    from onnxprof.runtime.workers.script.pytorch import PyTorchBackend

    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    config = {"sys_path": [], "threads": torch.get_num_threads(), "device": "cuda:0"}
    with pytest.raises(RuntimeError, match=r"built without CUDA.*--provider-option device=cpu"):
        PyTorchBackend(config, clocks=False)
    # That advice must not break CUDA, which refuses an option that it does not know.
    settings = Settings(provider=("cuda", "torch"), provider_option={"device": "cpu"})
    cuda, module = (config_for(Case("", x), Path(), settings, ()) for x in settings.provider)
    assert (cuda.provider_options, cuda.cuda_device, module.cuda_device) == ({}, 0, None)
