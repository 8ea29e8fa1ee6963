"""The checks that only a real NVIDIA GPU can settle. `doctor --provider cuda` runs them."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx

from onnxprof.bench.number_format import number, small
from onnxprof.bench.scheduler import Schedule
from onnxprof.bench.statistics import is_busy, round_medians
from onnxprof.errors import InputError
from onnxprof.graph.builder import GraphBuilder, layered_model
from onnxprof.passes.editor import MICROSOFT
from onnxprof.passes.jobs import PassJob
from onnxprof.passes.registry import PASSES
from onnxprof.profiler.gpu import other_jobs_sentence, throttling_note
from onnxprof.profiler.model_context import ModelContext
from onnxprof.profiler.profile import profile_cases
from onnxprof.profiler.tables import Tables
from onnxprof.results.case import Case
from onnxprof.results.recording import ProfileRecording
from onnxprof.runtime.deadline import Deadline, OutOfTime
from onnxprof.runtime.devices.providers import CPU, provider_named
from onnxprof.runtime.host import Host
from onnxprof.runtime.output_error import ROUNDING, agreement
from onnxprof.runtime.plan import Plan, built_plan
from onnxprof.runtime.session_config import PINNED, SessionConfig
from onnxprof.runtime.workers.case_workers import CaseWorkers
from onnxprof.runtime.workers.process import WorkerError, WorkerProcess

# The known workload: two blocks of equal convolutions. The first layer also reads the input from
# memory, so it belongs to neither. The batch is large enough that no card waits for launches.
BLOCKS, BATCH, RUNS = {"first": 1, "small": 2, "large": 6}, 512, 40
# The size of that workload's input and one result.
MIN_MB = 268
TOLERANCE = 0.25
# The power sensor averages over up to a second of varied work, so it only shows a gross error.
POWER_SPREAD = 5
# Most cards drop their clocks within this time.
PAUSE_S = 2.0
# TF32 and fp16 both keep ten bits of each factor.
TEN_BIT_ERROR = 0.01
Verdict = Literal["ok", "WRONG", "unknown"]
Answer = tuple[Verdict, str]
Feed = Mapping[str, Any]


@dataclass(frozen=True)
class GpuCheck:
    name: str
    verdict: Verdict
    evidence: str


class _Unknown(Exception):
    """A check has nothing to go by."""


def _verdict(is_right: object) -> Verdict:
    return "ok" if is_right else "WRONG"


def _against_the_cpu(what: str, error: float, limit: float = TEN_BIT_ERROR) -> Answer:
    text = f"the relative error against the CPU is {small(error)} (limit {limit:g}) for {what}"
    return _verdict(error <= limit), text


class GpuChecker:
    """Runs the checks on one provider. `recording` then holds its profile of a known workload."""

    def __init__(self, host: Host, provider: str) -> None:
        self._host, self._provider = host, provider_named(provider)
        self.recording = ProfileRecording()

    def checks(self, deadline: Deadline) -> Iterator[GpuCheck]:
        graph = self._provider.replay_option, self._provider.replay_value
        checks: dict[str, Callable[[], Answer]] = {
            "fp32": partial(self._outputs, "fp32"),
            "fp16": partial(self._outputs, "fp16"),
            "timing": self._timing,
            "copies": self._copies,
            "memory": self._memory,
            "energy": self._energy,
            "state": self._state,
            "warm-up": self._warm_up,
            "blocking": self._blocking,
            "graph": partial(self._binding, "a CUDA graph", graph),
            "pinned": partial(self._binding, "I/O binding on pinned memory", PINNED),
            "attention": self._attention,
            "PyTorch": self._pytorch,
        }
        for position, (name, check) in enumerate(checks.items()):
            self._host.context.progress(f"Checking {name}", position / len(checks))
            try:
                with deadline.enforced():
                    answer = check()
            except OutOfTime:
                answer = "unknown", "time ran out"
            except _Unknown as why:
                answer = "unknown", str(why)
            except (WorkerError, InputError) as error:
                answer = "WRONG", str(error)
            yield GpuCheck(name, *answer)

    def _plan(self, built: tuple[onnx.ModelProto, Feed], **fields: Any) -> Plan:
        host = self._host
        case = Case("check", self._provider.name, threads=host.machine.cores, **fields)
        return built_plan(case, host, *built, Path(tempfile.mkdtemp(dir=host.context.scratch)))

    def _error(
        self, config: SessionConfig, reference: SessionConfig, feeds: Sequence[Feed]
    ) -> float:
        """Return the output error of one session that is called with each of `feeds` in turn."""
        with self._host.untimed_worker() as worker:
            expected, actual = (
                [worker.outputs(x, feed) for feed in feeds] for x in (reference, config)
            )
        agreed = agreement(zip(actual, expected, strict=True))
        return agreed.error if agreed else float("inf")

    def _outputs(self, precision: str) -> Answer:
        built, host = layered_model({"": 2}, 4, activation="Tanh"), self._host
        exact = tuple(self._provider.exact_options.items())
        plan = self._plan(built, precision=precision, tweaks=exact)
        if precision == "fp16":
            context = ModelContext(plan.source, plan.measurement, host.machine)
            plan = replace(plan, runs=PassJob(PASSES[precision], context, host, []).fixed())
        error = self._error(plan.config, host.config(plan.source), [built[1]])
        limit = ROUNDING if exact and precision == "fp32" else TEN_BIT_ERROR
        return _against_the_cpu("a test model", error, limit)

    @cached_property
    def _tables(self) -> Tables:
        plan = self._plan(layered_model(BLOCKS, BATCH), batch=BATCH)
        self.recording.measurements = profile_cases([plan], Schedule(1, RUNS), self._host.context)
        return Tables(self.recording)

    def _figure(self, column: str) -> float:
        """Return a figure of the known workload, or 0 if it is unknown."""
        if reason := self._tables.measurements[0].reason:
            raise _Unknown(f"the test workload failed: {reason}")
        return float(self._tables.cases[column].fillna(0).iloc[0])

    def _timing(self) -> Answer:
        tables = self._tables
        notes = [*(measurement := tables.measurements[0]).notes, *measurement.method_notes]
        if 0 not in tables.timed:
            why = measurement.reason or f"no kernel times ({measurement.timing or 'not traced'})"
            return "WRONG", "; ".join([why, *notes])
        modules = tables.modules.set_index("module")["time_ms"]
        call_ms = self._figure("without_copies_ms") or self._figure("latency_ms")
        ratios = [self._figure("kernels_ms") / call_ms]
        source = "CUPTI" if measurement.timing == "device" else "blocking launches"
        lines = [f"kernel times from {source} add up to {ratios[0]:.0%} of a {call_ms:.3g} ms call"]
        # A provider that compiles the graph has one kernel for both blocks.
        if {"small", "large"} <= set(modules.index):
            expected, seen = BLOCKS["large"] / BLOCKS["small"], modules["large"] / modules["small"]
            lines.append(f"{expected:g} times the work took {seen:.2f} times as long")
            ratios.append(seen / expected)
        lines += ["the machine was busy, so try again when it is idle"] * is_busy(measurement)
        is_right = all(abs(ratio - 1) <= TOLERANCE for ratio in ratios)
        return _verdict(is_right), "; ".join([*lines, *notes])

    def _copies(self) -> Answer:
        whole_ms, bound_ms = self._figure("latency_ms"), self._figure("without_copies_ms")
        if not bound_ms:
            return "unknown", "a call could not be timed with its inputs and outputs on the GPU"
        text = f"a call takes {number(whole_ms)} ms, and {number(bound_ms)} ms without its copies"
        return _verdict(bound_ms < whole_ms), text

    def _memory(self) -> Answer:
        if not (held_mb := self._figure("peak_device_mb")):
            return "unknown", "the driver does not report the GPU memory in use"
        text = f"the driver reports {number(held_mb)} MB for a model that needs at least {MIN_MB}"
        return _verdict(held_mb >= MIN_MB), text

    def _energy(self) -> Answer:
        if not (watts := self._figure("gpu_power_w")):
            return "unknown", "the GPU has no energy counter, or another job was using it"
        states = self._tables.measurements[0].gpu_states
        sensed = max((state.power_w or 0 for state in states), default=0)
        text = f"the energy counter gives {number(watts)} W under load"
        if not sensed:
            return "unknown", f"{text}, but there is no power sensor to compare that with"
        return (
            _verdict(sensed / POWER_SPREAD <= watts <= POWER_SPREAD * sensed),
            f"{text}, and the power sensor {number(sensed)} W (limit: {POWER_SPREAD}× apart)",
        )

    def _state(self) -> Answer:
        measurement = self._tables.measurements[0]
        if problem := other_jobs_sentence([measurement]) or throttling_note(measurement):
            return "unknown", problem
        if not (sm_mhz := self._figure("gpu_sm_mhz")):
            return "unknown", "the driver does not report the GPU's clocks"
        return "ok", f"no other job or throttling was seen, at an SM clock of {number(sm_mhz)} MHz"

    def _warm_up(self) -> Answer:
        """Check that a turn after a pause takes as long as one that follows another."""
        with closing(CaseWorkers(self._plan(layered_model(BLOCKS, 8)), False, None)) as case:
            case.start(0)
            for turn in range(4):
                case.time_turn(turn, 0, 0, case.calls_per_turn())
            time.sleep(PAUSE_S)
            idle_mhz = case.gpu and case.gpu.clocks()[0]
            case.time_turn(4, 0, 0, case.calls_per_turn())
        *warm_ms, paused_ms = round_medians(case.measurement).values()
        ratio = paused_ms / statistics.median(warm_ms)
        clock = f", in which the SM clock went to {idle_mhz:,} MHz," if idle_mhz else ","
        text = f"after {PAUSE_S:g} s of idling{clock} a warmed-up call took {ratio:.2f}× as long"
        return _verdict(ratio <= 1 + TOLERANCE), text

    def _blocking(self) -> Answer:
        waits = self._host.blocking(self._provider.name).waits
        how = "makes" if waits else "does not make"
        text = f"CUDA_LAUNCH_BLOCKING, the fallback for CUPTI, {how} each node wait"
        return _verdict(waits), text

    def _binding(self, words: str, tweak: tuple[str, str]) -> Answer:
        builder, random = GraphBuilder(), np.random.default_rng(0)
        x = builder.input(random.standard_normal((8, 64), np.float32))
        y = builder.node("MatMul", x, builder.constant(random.standard_normal((64, 64)), "f"))
        built = builder.model({y: np.float32}), builder.inputs
        feeds = [{x: random.standard_normal((8, 64), np.float32)} for _ in range(3)]
        plan = self._plan(built, tweaks=(tweak,))
        error = self._error(plan.config, self._host.config(plan.source), feeds)
        return _against_the_cpu(f"three different calls with {words}", error)

    def _attention(self) -> Answer:
        """Check that the fused attention kernel reads lengths as `attention_lengths` expects."""
        random, lengths = np.random.default_rng(0), np.array([64, 40], np.int32)
        kept = np.arange(64) < lengths[:, None]
        tokens = random.normal(0, 0.25, (2, 64, 128)).astype(np.float16)
        configs = []
        for mask in (lengths, kept.astype(np.int32)):
            builder = GraphBuilder()
            x, given = builder.input(tokens), builder.constant(mask)
            y = builder.add("MultiHeadAttention", x, x, x, "", given, domain=MICROSOFT, num_heads=2)
            y = builder.add("Where", builder.constant(kept[..., None]), y, np.float16(0))
            model = builder.model({y: np.float16})
            model.opset_import.add(domain=MICROSOFT, version=1)
            configs.append(self._plan((model, builder.inputs)).config)
        on_cpu = replace(configs[1], provider=CPU, provider_options={})
        error = self._error(configs[0], on_cpu, [builder.inputs])
        return _against_the_cpu("fp16 MultiHeadAttention with key lengths", error)

    def _pytorch(self) -> Answer:
        with WorkerProcess(self._host.interpreter) as worker:
            try:
                return "ok", f"PyTorch {worker.ask('pytorch_for_cuda')} can use the GPU"
            except WorkerError as error:
                text = f"--provider torch, which is optional, cannot use the GPU: {error}"
                return "unknown", text
