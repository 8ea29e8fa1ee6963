"""Estimates how long the steps of a search take, from what the baseline and earlier steps took."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from onnxprof.graph.model import Model
from onnxprof.inputs.dataset import MAX_CALIBRATION_CALLS
from onnxprof.inputs.sample_files import MAX_FILES
from onnxprof.inputs.samples import MAX_CALLS
from onnxprof.passes.base import Quantizer
from onnxprof.runtime.workers.calls import ENOUGH_CALLS, SHORT_TURN_MS, TURN_MS
from onnxprof.tuner.fixes import Fix, calibrates
from onnxprof.tuner.policy import POLICY

# Starting a worker, and starting the child that makes a copy.
WORKER_S, CHILD_S = 0.4, 1.0
# Reading, changing and writing a model. The runtime's quantiser does that several times.
COPY_BYTES_PER_S, COPY_NODES_PER_S, QUANTIZER_COPIES = 100e6, 2_000, 2.5
# A call that keeps every tensor for calibrating takes this many plain ones.
CALIBRATION_FACTOR = 3
# A build that need not calibrate takes about this share of the time of one that does.
CALIBRATED = 0.6
# Each probe varies at most this many calls.
VARIATION_CALLS = 4
# Handing one call's inputs and outputs between processes, and judging them.
CHECK_S = 0.004
# Each has at least the first number of calls, unless those take over that share of the budget.
LEAST_CALLS, LEAST_CALLS_SHARE, MOST_CALLS = 3, 0.02, MAX_CALLS
# A call that takes longer than this needs no further ones to warm up.
SLOW_CALL_S = 0.3


@dataclass
class Costs:
    budget_s: float
    model: Model
    load_s: float
    # The baseline's time for one call, and for one call of each timed sample.
    call_s: float
    pass_s: float
    clock: Callable[[], float]
    # Whether a drop is limited, and whether each check needs a new session, as in a random model.
    limits_drop: bool = False
    reloads: bool = False
    _fix_s: dict[str, float] = field(default_factory=dict)

    @property
    def check_s(self) -> float:
        return self.call_s + CHECK_S + (self.load_s if self.reloads else 0)

    def _calls(self, share: float, call_s: float) -> int:
        in_budget = self.budget_s / call_s
        least = min(LEAST_CALLS, LEAST_CALLS_SHARE * in_budget)
        return int(min(max(share * in_budget, least, 1), MOST_CALLS))

    @property
    def calibration_calls(self) -> int:
        return min(
            self._calls(POLICY.calibration_share, self.call_s + CHECK_S), MAX_CALIBRATION_CALLS
        )

    @property
    def selection_calls(self) -> int:
        return self._calls(
            POLICY.selection_share * (POLICY.loss_factor if self.limits_drop else 1), self.check_s
        )

    @property
    def validation_calls(self) -> int:
        return self._calls(
            POLICY.validation_share * (POLICY.loss_factor if self.limits_drop else 1), self.check_s
        )

    @property
    def bound_calls(self) -> int:
        return max(int(min(POLICY.bound_share * self.budget_s / self.check_s, MAX_FILES)), 1)

    @property
    def variation_calls(self) -> int:
        return int(
            min(max(POLICY.selection_share * self.budget_s / self.check_s, 1), VARIATION_CALLS)
        )

    @property
    def ranking_s(self) -> float:
        return POLICY.sensitivity_share * self.budget_s

    @property
    def warmup(self) -> int | None:
        return 0 if self.pass_s > SLOW_CALL_S else None

    @property
    def open_s(self) -> float:
        """For a new worker to load the model."""
        return WORKER_S + self.load_s

    def start_s(self, scale: float = 1) -> float:
        """Until a new worker is warm. Its calls are `scale` times as long as the baseline's."""
        return self.open_s + self.pass_s * scale + min(20 * self.pass_s, 0.2)

    def turn_s(self, scale: float = 1) -> float:
        pass_s = self.pass_s * scale
        return 1.2 * max(min(ENOUGH_CALLS * pass_s, TURN_MS / 1e3), SHORT_TURN_MS / 1e3, pass_s)

    def fix_s(self, fix: Fix, calibration_calls: int) -> float:
        if fix.key in self._fix_s:
            return self._fix_s[fix.key]
        model = self.model
        copy_s = model.weight_bytes / COPY_BYTES_PER_S + len(model.graph.nodes) / COPY_NODES_PER_S
        copy_s *= QUANTIZER_COPIES if isinstance(fix, Quantizer) and fix.copies_model else 1
        calls_s = self.load_s + CALIBRATION_FACTOR * calibration_calls * self.call_s
        return CHILD_S + copy_s + (calls_s if calibrates(fix) else 0)

    @contextmanager
    def learning(self, fix: Fix) -> Iterator[None]:
        """The block applies the rule's fix, and its time is the estimate from then on."""
        started = self.clock()
        yield
        # The next build finds the calibration done.
        is_first = calibrates(fix) and fix.key not in self._fix_s
        self._fix_s[fix.key] = (self.clock() - started) * (CALIBRATED if is_first else 1)
