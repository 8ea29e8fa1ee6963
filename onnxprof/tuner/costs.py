"""Estimates how long each step of a search takes, and how many inference calls fit the budget."""

from collections.abc import Iterator
from contextlib import contextmanager

from onnxprof.bench.output_check import is_random
from onnxprof.inputs.dataset import MAX_CALIBRATION_CALLS
from onnxprof.inputs.sample_files import MAX_FILES
from onnxprof.inputs.samples import MAX_CALLS
from onnxprof.passes.base import Quantizer
from onnxprof.runtime.workers.calls import ENOUGH_CALLS, SHORT_TURN_MS, TURN_MS
from onnxprof.runtime.workers.case_workers import CaseWorkers
from onnxprof.tuner.fixes import Fix, calibrates
from onnxprof.tuner.policy import POLICY

# The seconds to start a worker, and to start the child process that applies a pass.
WORKER_S, CHILD_S = 0.4, 1.0
# The speed of reading, changing and writing a model. The runtime's quantizer does that repeatedly.
COPY_BYTES_PER_S, COPY_NODES_PER_S, QUANTIZER_COPIES = 100e6, 2_000, 2.5
# A call that keeps every tensor for calibrating takes as long as this many plain ones.
CALIBRATION_FACTOR = 3
# A build that need not calibrate takes about this share of the time of one that does.
CALIBRATED = 0.6
# Each variation of the samples is tried on at most this many calls.
VARIATION_CALLS = 4
# The seconds to hand one call's inputs and outputs between processes, and to compare them.
CHECK_S = 0.004
# Each set of samples gets at least this many calls, unless they take over this share of the budget.
MIN_CALLS, MIN_CALLS_SHARE = 3, 0.02
# A call that takes longer than this needs no further ones to warm up.
SLOW_CALL_S = 0.3
# A profile of the baseline times its kernels over this many calls.
PROFILED_CALLS = 3


class StepCosts:
    """Estimates of how long the steps of tuning one model take, such as loading or quantizing."""

    def __init__(self, baseline: CaseWorkers, budget_s: float, limits_loss: bool) -> None:
        plan, self.budget_s = baseline.plan, budget_s
        self._model, self._clock = plan.source, plan.host.context.clock
        self._fix_s: dict[str, float] = {}
        # The seconds for one call of each timed sample, for one call, and for loading.
        self.pass_s = baseline.call_ms / 1e3
        self.call_s = self.pass_s / len(plan.weights)
        self._load_s = (baseline.measurement.load_ms or 0) / 1e3
        self.warmup = 0 if self.pass_s > SLOW_CALL_S else None
        # The seconds for a new worker to load the model, for a profile, and for ranking layers.
        self.open_s = WORKER_S + self._load_s
        self.profile_s = 2 * self.open_s + (PROFILED_CALLS + 2) * self.pass_s
        self.ranking_s = POLICY.sensitivity_share * budget_s
        # The seconds to check one call's outputs. A random model needs a new session for each.
        self.check_s = self.call_s + CHECK_S + (self._load_s if is_random(plan.source) else 0)

        factor, checks = POLICY.loss_factor if limits_loss else 1, budget_s / self.check_s
        calibrating = _calls(POLICY.calibration_share, budget_s / (self.call_s + CHECK_S))
        self.calibration_calls = min(calibrating, MAX_CALIBRATION_CALLS)
        self.selection_calls = _calls(factor * POLICY.selection_share, checks)
        self.validation_calls = _calls(factor * POLICY.validation_share, checks)
        self.bound_calls = max(int(min(POLICY.bound_share * checks, MAX_FILES)), 1)
        self.variation_calls = max(int(min(POLICY.selection_share * checks, VARIATION_CALLS)), 1)

    def start_s(self, scale: float = 1) -> float:
        """Estimate the seconds to start a worker process, load a model and warm it up.

        `scale` is that model's latency divided by the baseline's.
        """
        return self.open_s + self.pass_s * scale + min(20 * self.pass_s, 0.2)

    def turn_s(self, scale: float = 1) -> float:
        """Estimate the seconds that one model runs in one round of an interleaved benchmark.

        `scale` is that model's latency divided by the baseline's.
        """
        pass_s = self.pass_s * scale
        return 1.2 * max(min(ENOUGH_CALLS * pass_s, TURN_MS / 1e3), SHORT_TURN_MS / 1e3, pass_s)

    def fix_s(self, fix: Fix, available_calls: int) -> float:
        """Estimate the seconds to apply `fix` to the model, including any calibration.

        `available_calls` is the most inference calls for which there is calibration data.
        """
        if fix.key in self._fix_s:
            return self._fix_s[fix.key]
        model, calls = self._model, min(self.calibration_calls, available_calls)
        copy_s = model.weight_bytes / COPY_BYTES_PER_S + len(model.graph.nodes) / COPY_NODES_PER_S
        copy_s *= QUANTIZER_COPIES if isinstance(fix, Quantizer) and fix.copies_model else 1
        calibration_s = self._load_s + CALIBRATION_FACTOR * calls * self.call_s
        return CHILD_S + copy_s + (calibration_s if calibrates(fix) else 0)

    @contextmanager
    def learning(self, fix: Fix) -> Iterator[None]:
        """Time a block that applies a pass, and use that time as the estimate from then on."""
        started = self._clock()
        yield
        # The next build finds the calibration done.
        is_first = calibrates(fix) and fix.key not in self._fix_s
        self._fix_s[fix.key] = (self._clock() - started) * (CALIBRATED if is_first else 1)


def _calls(share: float, in_budget: float) -> int:
    """Return `share` times `in_budget` as a number of inference calls, from 1 to `MAX_CALLS`.

    `in_budget` is the number of calls that would fill the whole time budget.
    """
    least = min(MIN_CALLS, MIN_CALLS_SHARE * in_budget)
    return int(min(max(share * in_budget, least, 1), MAX_CALLS))
