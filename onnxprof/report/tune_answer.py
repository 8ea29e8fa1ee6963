"""The sentences that open the result of tuning one model: the answer, and the evidence for it.

Every latency here is read from `Tables.cases`, as are those of the table, the chart and best.json.
A sentence may be empty, since `View.summary` leaves those out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from onnxprof.bench.number_format import (
    PAIRED,
    SAME_RATIO,
    agreement_text,
    drop_text,
    factor_text,
    number,
    small,
)
from onnxprof.bench.statistics import Estimate, p99, verdict, were_interleaved
from onnxprof.profiler.quality_summary import (
    LARGE_ERROR,
    quality_sentences,
    score_text,
    validation_sentences,
)
from onnxprof.profiler.tables import Tables
from onnxprof.profiler.tokens import first_token_ms, tokens_per_s
from onnxprof.report import code_changes, trials
from onnxprof.report.pytorch import gains_over_pytorch
from onnxprof.report.summary import Tone
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.recording import TuneRecording
from onnxprof.runtime.output_error import ROUNDING
from onnxprof.tuner import limits
from onnxprof.tuner.pareto_front import fastest_unproven

# A change in the time to load is mentioned from this factor on.
LOAD_CHANGE = 2
ORIGINAL, TUNED, CLOSEST = "original", "tuned", "closest to the limits"


def settings_text(case: Case) -> str:
    """List a configuration's settings, except ONNX Runtime's default optimization level."""
    hidden = ("model", "host", "variant", "opt" if case.opt == "all" else "")
    return ", ".join(word for name, word in case.words().items() if name not in hidden)


def versions(search: TuneRecording) -> dict[str, int]:
    """Return the cases whose latencies may stand side by side, by the names that they are shown as.

    Cases that were timed at different moments would show the machine's drift as a difference.
    """
    result = search.result
    name, other = (CLOSEST, result.nearest_miss) if result.best is None else (TUNED, result.best)
    if result.default is None:
        return {}
    if other is None or other == result.default:
        return {ORIGINAL: result.default}
    together = were_interleaved(search.measurements[result.default], search.measurements[other])
    both = {ORIGINAL: result.default, name: other}
    return both if together and not result.out_of_time else {name: other}


def goal_column(tables: Tables[TuneRecording]) -> str:
    """Return the column of `Tables.cases` that holds what the search tried to improve."""
    rates = tables.cases["samples_per_s"][list(versions(tables.recording).values())]
    by_rate = tables.recording.request.goal == "throughput" and rates.notna().all()
    return "samples_per_s" if by_rate else "latency_ms"


@dataclass(frozen=True)
class TuneAnswer:
    """Describes the result of a search that has a winner, which may be the original model."""

    tables: Tables[TuneRecording]
    default: int
    best: int

    @property
    def _search(self) -> TuneRecording:
        return self.tables.recording

    @property
    def _before(self) -> Measurement:
        return self.tables.measurements[self.default]

    @property
    def _after(self) -> Measurement:
        return self.tables.measurements[self.best]

    @cached_property
    def _cost(self) -> tuple[Estimate | None, str]:
        """The winner's time over the original's, and what that rests on if the machine was busy."""
        # The trials chose the winner, so their figures overstate its gain.
        if self.best == self.default or self._search.result.out_of_time:
            return None, ""
        return limits.cost_ratio(self._before, self._after, self._search.request)

    @property
    def is_faster(self) -> bool:
        return verdict(self._cost[0]) == "faster" and not self._search.result.unconfirmed

    @property
    def differs_from_medians(self) -> bool:
        """Whether the speed-up, which leaves out disturbed calls and drift, is not their ratio."""
        cost, column = self._cost[0], goal_column(self.tables)
        old, new = self.tables.cases[column][[self.default, self.best]]
        ratio = new / old if column == "latency_ms" else old / new
        return cost is not None and abs(cost.value / ratio - 1) > SAME_RATIO

    @property
    def tone(self) -> Tone:
        is_within_limits = limits.excess(self._after, self._search.request) <= 1
        return Tone.GOOD if self.is_faster and is_within_limits else Tone.NEUTRAL

    def sentences(self) -> list[str]:
        if self._search.request.goal == "capacity":
            return self._capacity()
        lead = trials.time_ran_out([self._search])
        if self.best == self.default:
            return [lead, self._no_gain()]
        return [lead, self._speed(), self._outputs()]

    def _capacity(self) -> list[str]:
        original, p99_ms = self._before, self.tables.cases["p99_ms"][self.best]
        before_ms = p99(original)
        tail = f"a p99 of {number(before_ms)} ms" if before_ms else "too few calls for a p99"
        with_tail = f", with a p99 latency of {number(p99_ms)} ms" if pd.notna(p99_ms) else ""
        return [
            f"The model sustained {original.case.rate:,g} calls a second in two separate "
            f"runs{with_tail}.",
            "At that rate, the original with one caller "
            f"{'is overloaded' if original.overload else f'has {tail}'}.",
        ]

    def _no_gain(self) -> str:
        if fastest_unproven(self._search):
            return "A faster version was found, but it was not proven to be accurate enough."
        if trials.lacked_time(self._search):
            return "No speed-up was found yet."
        if self._search.result.code_change:
            return code_changes.ONLY_WITH_CODE
        return "No change was confirmed to make the model faster, so it stays as it is."

    def _speed(self) -> str:
        cost, doubt = self._cost[0], self._search.result.unconfirmed
        if cost is None and doubt:
            return (
                f"The tuned model won its short trials, but its speed-up is unconfirmed: {doubt}."
            )
        if cost is None:
            return "The speed-up is unknown, because the original could not be measured."
        gain, column = cost.inverse(), goal_column(self.tables)
        if not self.is_faster:
            text = f"The tuned model measured {factor_text(gain)} as fast as the original"
            return f"{text}, but that is not confirmed: {doubt}." if doubt else f"{text}."
        text = f"The model is now {number(gain.value)}× as fast"
        if column == "samples_per_s":
            batch = self._after.case.batch
            text = f"The model now has {number(gain.value)}× the throughput, at batch {batch}"
        if self.differs_from_medians:
            return f"{text}."
        old, new = self.tables.cases[column][[self.default, self.best]]
        unit = "ms a call" if column == "latency_ms" else "samples a second"
        return f"{text}: {number(new)} {unit} instead of {number(old)}."

    def _outputs(self) -> str:
        """Say in one sentence whether the precision changed, and what became of the outputs."""
        precision, quality = self._after.case.precision or "", self._quality()
        if precision in ("", self._before.case.precision):
            return quality and f"{quality[0].upper()}{quality[1:]}."
        how = "quantized" if precision.startswith("int") else "converted"
        return f"It was {how} to {precision}{quality and f', and {quality}'}."

    def _quality(self) -> str:
        score, error = self._after.score, self._after.output_error
        if score and score.against in ("labels", "function") and self._after.error_samples:
            old, new = (score_text(value, score) for value in (score.before, score.after))
            what = "its accuracy" if score.against == "labels" else "its score on your metric"
            return f"{what} stayed at {new}" if old == new else f"{what} went from {old} to {new}"
        if error is None:
            return ""
        if error <= ROUNDING:
            where = " on random inputs" * (self._after.error_samples == 0)
            return f"its outputs match the original's{where}"
        if not self._after.error_samples:
            return "its accuracy on real data is unknown"
        if score:
            return f"its accuracy loss is {drop_text(score.drop, score)}"
        return f"its outputs have a relative error of {small(error)}"

    def evidence(self) -> Iterator[str]:
        search, winner = self._search, self._after
        yield from trials.refused_rewrites(search)
        if self.best == self.default:
            row = self.tables.cases.iloc[self.best]
            clean = row["undisturbed_ms"] if self.tables.trusted[self.best] else None
            alone = f", or {ms} ms when no other program slows it" if (ms := number(clean)) else ""
            yield f"A call of the original takes {number(row['latency_ms'])} ms{alone}."
        elif search.result.winner:
            yield f"What changed: {trials.changes_text(search.result.winner)}."
        else:
            yield f"The tuned settings are: {settings_text(winner.case)}."
        if taken := trials.taken_sentence(search):
            over = limits.over_limits(winner, search.request)
            yield taken + (over and f" As built now, it is {over}.")
        if self.best != self.default and search.request.goal != "capacity":
            yield " ".join(self._measurements())
        yield " ".join(self._accuracy())
        yield trials.exact_sentence(search)
        yield from gains_over_pytorch(search)
        yield from search.result.warnings

    def _measurements(self) -> Iterator[str]:
        (cost, basis), before, after = self._cost, self._before, self._after
        if cost and self.is_faster:
            yield f"A final, interleaved benchmark confirmed {factor_text(cost.inverse())}."
        if self.differs_from_medians:
            yield PAIRED
        if basis:
            yield f"The machine was busy, so the speed-up is computed from {basis}."
        if before.may_run and (over := limits.over_limits(before, self._search.request)):
            yield f"The original is {over}."
        if (old := tokens_per_s(before)) and (new := tokens_per_s(after)):
            yield (
                f"It generates {number(new)} tokens a second instead of {number(old)}, and the "
                f"first token takes {number(first_token_ms(after))} ms."
            )
        if (old := before.peak_rss_mb) and (new := after.peak_rss_mb):
            yield f"Peak memory is {number(new)} MB instead of {number(old)}."
        old, new = before.load_ms, after.load_ms
        if old and new and not 1 / LOAD_CHANGE < new / old < LOAD_CHANGE:
            yield f"It loads in {number(new)} ms instead of {number(old)}."

    @property
    def _answer_has_test_result(self) -> bool:
        """Whether the answer has the test set's figures, and nothing about them needs saying."""
        score = self._after.score
        is_plain = score and score.against == "labels" and not score.doubt
        is_near = (self._after.output_error or 0) <= LARGE_ERROR
        return bool(is_plain and is_near and validation_sentences(self._search))

    def _test_sentences(self) -> str:
        search = self._search
        return quality_sentences(self._after, search.request.max_drop, search.result.tested)

    def method(self) -> list[str]:
        return [self._test_sentences()] if self._answer_has_test_result else []

    def _accuracy(self) -> Iterator[str]:
        search, winner = self._search, self._after
        score, error = winner.score, winner.output_error
        is_exact = error is not None and error <= ROUNDING
        if self.best == self.default and is_exact:
            return
        if error and not is_exact and not winner.error_samples:
            yield f"On random inputs, its outputs have a relative error of {small(error)}."
        elif score and (not is_exact or score.against in ("labels", "function")):
            yield from () if self._answer_has_test_result else [self._test_sentences()]
        yield from validation_sentences(search)
        if winner.generation and winner.top1 is not None:
            yield f"It picks the original's next token {agreement_text(winner.top1)} of the time."
