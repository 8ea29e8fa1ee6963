"""Simulates whole searches, with the real policy, on candidates whose true effects are known."""

import math
from dataclasses import dataclass
from random import Random

import numpy as np

from onnxprof.bench.metrics.loss_bound import least_samples
from onnxprof.bench.metrics.scorer import paired_score
from onnxprof.bench.statistics import Estimate
from onnxprof.inputs.dataset import Dataset
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement, Status
from onnxprof.results.recording import TuneRecording
from onnxprof.results.score import Score
from onnxprof.results.tune import (
    Change,
    TuneRequest,
    TuneResult,
    with_changes,
)
from onnxprof.results.turn import Turn
from onnxprof.runtime.deadline import Deadline, OutOfTime, may_wait_s
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.tuner.acceptance import Quality, VariationError
from onnxprof.tuner.outcomes import outcomes
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.search import conclude, explore
from onnxprof.tuner.short_trials import ShortResult
from onnxprof.tuner.trial_log import Proposal, TrialLog

LIMIT = 0.01


def flips(random, loss, count):
    """A classifier: each sample is right or wrong."""
    return (random.random(count) < loss).astype(float), np.ones(count)


def garbled_lines(random, loss, count):
    """A recognizer: lines of any length, of which a few lose most of their symbols."""
    lost = (random.random(count) < loss / 0.7) * random.uniform(0.4, 1, count)
    return lost, random.integers(5, 80, count).astype(float)


def rare_ruin(random, loss, count):
    """An encoder: every sample loses 0.2%, and the rest of the loss is in a few that are ruined."""
    ruined = random.random(count) < (loss - 0.002) / 0.998
    return np.where(ruined, 1, random.uniform(0.001, 0.003, count)), np.ones(count)


@dataclass(frozen=True)
class TrueEffect:
    """What a change really does, and what the search is told to expect of it."""

    time: float = 0.5
    error: float = 0.0
    # What only validation finds: more error on the validation set, and that on a test input.
    unseen_error: float = 0.0
    variation_error: float = 0.0
    memory_mb: float = 0.0
    seconds: float = 1.0
    estimate_s: float = 1.0
    gain: float = 0.5
    crashes: bool = False
    slot: str = ""


def losing(drop):
    return Score("top1", ("out",), 1, 1 - drop, 9, 0, 1)


class SimulatedSubject:
    """Stands in for a `ModelSubject`, with known effects and a clock of its own."""

    def __init__(self, effects, noise=0.0, busy_benchmarks=(), threads=2, short_s=None):
        """With `short_s`, candidates get a short trial that takes so long."""
        self.effects, self.noise, self.short_s, self.short_order = effects, noise, short_s, []
        self.busy_benchmarks, self.threads = busy_benchmarks, threads
        self.now_s, self.benchmarks, self.order, self._latest = 0.0, 0, [], {}
        self._random = Random(0)

    def propose(self):
        for name, effect in self.effects.items():
            if (change := Change(name, effect.slot or name, name)) not in self.log.best:
                yield Proposal(change, with_changes(self.log.best, change), effect.gain)

    def _wait(self, seconds):
        """As a wait for a worker, which ends at the deadline."""
        allowed_s = may_wait_s(seconds)
        self.now_s += allowed_s
        if allowed_s < seconds:
            raise OutOfTime

    def total(self, candidate, field):
        return sum(getattr(self.effects[change.name], field) for change in candidate)

    def _ms(self, candidate):
        return 10.0 * math.prod(self.effects[change.name].time for change in candidate)

    def _timed(self, candidate):
        ms, busy = self._ms(candidate), self.benchmarks in self.busy_benchmarks
        turns = [
            Turn(
                i,
                0,
                [ms * self._random.lognormvariate(0, 0.5 if busy else self.noise)],
                0,
                [],
                [0] * busy,
                cpu_ms=ms,
            )
            for i in range(8)
        ]
        case = Case("model", "cpu", threads=self.threads)
        peak_mb = 100 + self.total(candidate, "memory_mb")
        self._latest[candidate] = Measurement(
            case, Status.OK, turns=turns, peak_rss_mb=peak_mb, group=self.benchmarks
        )
        return self._latest[candidate]

    def cost_s(self, proposal):
        return self.effects[proposal.change.name].estimate_s

    def cost_to_confirm_s(self):
        return 2.0

    def short_trial(self, proposal):
        if self.short_s is None:
            return None
        self.short_order.append(proposal.change.name)
        self._wait(self.short_s)
        ratio = self._ms(proposal.candidate) / self._ms(self.log.best)
        return proposal.candidate, ShortResult([Estimate(ratio)])

    def check(self, proposal):
        self.order.append(proposal.change.name)
        self._wait((effect := self.effects[proposal.change.name]).seconds)
        if effect.crashes:
            raise WorkerError("it crashed")
        error = self.total(proposal.candidate, "error")
        return Quality(proposal.candidate, error, 9, score=losing(error / 2), on_selection_set=True)

    def benchmark(self, best, rival, effort, fresh):
        self._wait(0.5)
        self.benchmarks += 1
        return self._timed(best), self._timed(rival)

    def validate(self, candidate):
        self._wait(0.5)
        error = self.total(candidate, "error") + self.total(candidate, "unseen_error")
        varied = VariationError("a mask", self.total(candidate, "variation_error"), 0)
        return Quality(candidate, error, 9, variations=[varied], score=losing(error / 2))

    def confirm(self, best, seconds):
        try:
            return self.benchmark((), best, 1, True)
        except OutOfTime:
            return None

    def latest(self, candidate):
        return self._latest.get(candidate) or self._timed(candidate)

    def search(self, budget_s=60, trials=(), reserve_s=0, **limits):
        request, entries = TuneRequest("latency", **limits), list(trials)
        log, deadline = TrialLog(entries), Deadline(self.now_s + budget_s, lambda: self.now_s)
        self.log, self.request = log, request
        explore(self, [self.propose], deadline, reserve_s=lambda: reserve_s)
        self.conclusion = conclude(self, deadline)
        result = TuneResult(0, winner=self.conclusion.winner or ())
        search = TuneRecording(request=request, log=entries, result=result)
        self.trials, self.rows = log.trials, {row.name: row for row in outcomes(search)}
        return [change.name for change in result.winner]


class LossySubject(SimulatedSubject):
    """The more that a candidate loses, the faster it is, so the search is drawn to the worst."""

    def __init__(self, losses, samples, draw, random):
        effects = {
            f"int8_{place}": TrueEffect(0.7 ** (place + 1), gain=random.random(), slot="precision")
            for place in range(len(losses))
        }
        super().__init__(effects)
        self.losses = dict(zip(effects, sorted(losses), strict=True))
        self._drawn = {name: draw(random, loss, samples) for name, loss in self.losses.items()}
        self._sets = {
            x: Dataset(range(samples)).split(x, True) for x in ("selection", "validation")
        }

    def _quality(self, candidate, split):
        lost, weights = (column[self._sets[split]] for column in self._drawn[candidate[0].name])
        before, after = (list(zip(x, weights, strict=True)) for x in (lost * 0 + 1, 1 - lost))
        score, losses = paired_score("top1", ("out",), before, after, counts=True)
        available = len(self._sets["validation"])
        return Quality(
            candidate,
            0.02,
            len(lost),
            score=score,
            on_selection_set=split == "selection",
            lossy=True,
            losses=[losses],
            available=available,
            too_few=available < least_samples(LIMIT, POLICY.first_risk),
        )

    def check(self, proposal):
        return self._quality(proposal.candidate, "selection")

    def validate(self, candidate):
        return self._quality(candidate, "validation")


def saved_winner(losses, samples, draw, random):
    """The true loss of one search's winner, which is 0 for the original."""
    subject = LossySubject(losses, samples, draw, random)
    return sum(subject.losses[name] for name in subject.search(max_drop=LIMIT))
