"""Tries the fixes that apply to a search's leader, and combines those that win.

It goes in stages, each on top of what the last one kept: cures for the causes that were seen, then
lower precisions, then session settings. Within a stage, the fix with the most at stake goes first.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from onnxprof.analysis.limits import excesses
from onnxprof.analysis.statistics import Estimate, ratio, verdict
from onnxprof.analysis.tables import Tables
from onnxprof.analysis.wording import error_text, number
from onnxprof.commands.steps.cases import measure_cases
from onnxprof.commands.steps.waves import Waves
from onnxprof.fixes.applying import Fixer
from onnxprof.fixes.catalogue import FIXES
from onnxprof.fixes.findings import times_of
from onnxprof.fixes.fix import Fix, Safety
from onnxprof.fixes.sparing import mixed
from onnxprof.measure.plan import Plan
from onnxprof.prepare.planner import Planner
from onnxprof.results.case import Case
from onnxprof.results.recording import Attempt, Outcome

# The shares of the budget for timing the kernels and for one wave, and the share after which no
# further copy of the model is made.
DIAGNOSIS_SHARE, WAVE_SHARE, BUILD_SHARE = 0.03, 0.1, 0.55
DIAGNOSIS_RUNS = 4
# A decoder's copies take long to time and to confirm, so making them stops sooner.
DECODER_BUILD_SHARE = 0.4
# A fix that keeps the outputs may move them this much, by adding in another order.
ROUNDING = 1e-3
# One process can be this much faster than another by luck, so a smaller gain is measured twice.
LUCK = 1.15
# A fix for the load is kept if it shortens that by this factor.
LOAD_GAIN = 1.5
# While the model is over --max-memory, a fix is kept if it cuts the peak by this factor.
MEMORY_GAIN = 1.05
# A lower precision is not worth its error for layers that take less of a call than this.
LEAST_SHARE = 0.03
OUT_OF_TIME = "--budget ran out"

_STAGES: tuple[Callable[[Fix], bool], ...] = (
    lambda fix: fix.goes_first,
    lambda fix: bool(fix.cure) and not (fix.lowers_to or fix.for_load or fix.goes_first),
    lambda fix: bool(fix.lowers_to),
    lambda fix: fix.shares_cache,
    lambda fix: fix.for_load or (bool(fix.options) and not fix.lowers_to),
)


class FixSearch:
    def __init__(self, waves: Waves, planner: Planner, plain: Plan) -> None:
        self._waves, self._plain, self._settings = waves, plain, waves.recording.settings
        runs = self._settings.runs and min(self._settings.runs, DIAGNOSIS_RUNS)
        schedule = replace(
            waves.schedule(DIAGNOSIS_SHARE), runs=runs, settled=lambda _: True, min_rounds=3
        )
        # Of a generation's phases, the last is the one that is repeated.
        (found,) = measure_cases(planner.with_phases([plain])[-1:], schedule, waves.context)
        self._tables = Tables(structs.replace(waves.recording, measurements=[found]))
        self._fixer = Fixer(planner, found, plain.loop)
        self.attempts: dict[str, Attempt] = {}
        self._by_name: dict[str, Fix] = {}
        # The fixes that have won so far, and those that only open the way for lower precisions.
        self._kept: list[Fix] = []
        self._enabling: list[Fix] = []

    def again(self, plain: Plan, case: Case) -> Plan:
        """Another plain plan, with the fixes of this case."""
        return self._fixer.plan(plain, [self._by_name[name] for name in case.fixes])

    def best(self) -> Plan:
        for stage in _STAGES:
            self._stage([fix for fix in FIXES.values() if stage(fix)])
        return self._plan(self._kept)

    def _plan(self, fixes: Sequence[Fix]) -> Plan:
        self._by_name |= {fix.name: fix for fix in fixes}
        return self._fixer.plan(self._plain, list({fix.name: fix for fix in fixes}.values()))

    def _with(self, fix: Fix) -> list[Fix]:
        needed = [
            each for each in self._enabling if fix.lowers_to or (fix.cure and each.goes_first)
        ]
        return [*self._kept, *needed, fix]

    def _note(self, fix: Fix, status: Outcome, reason: str = "", **fields: object) -> None:
        before = self.attempts.get(fix.name) or Attempt(fix.name, [], status)
        self.attempts[fix.name] = structs.replace(before, status=status, reason=reason, **fields)

    def _applicable(self, fixes: list[Fix]) -> list[Fix]:
        """The most promising first."""
        stakes: dict[str, float] = {}
        for fix in fixes:
            seen = fix.see(self._fixer.scene(self._fixer.model(self._plain, self._with(fix)[:-1])))
            if seen and self._is_allowed(fix):
                layers = [node.name for node in seen.nodes]
                self._note(fix, Outcome.NOT_TRIED, OUT_OF_TIME, layers=layers)
                times = times_of(self._tables, 0, layers)
                stakes[fix.key] = fix.stake(times) if times else 0
                if (
                    times
                    and fix.lowers_to
                    and times.layers < LEAST_SHARE * sum(times.by_op_type.values())
                ):
                    self._note(
                        fix, Outcome.NOT_TRIED, f"its layers take under {LEAST_SHARE:.0%} of a call"
                    )
                    del stakes[fix.key]
        return [FIXES[key] for key in sorted(stakes, key=lambda key: -stakes[key])]

    def _is_allowed(self, fix: Fix) -> bool:
        """The user's own choices narrow the search."""
        settings, recipe = self._settings, self._settings.int8_recipe.removesuffix("-full")
        if fix.lowers_to == "int8" and recipe != "auto" and fix.key != f"int8_{recipe}":
            return False
        asked = not fix.lowers_to or fix.lowers_to in (settings.precision or [fix.lowers_to])
        return asked and not fix.options.keys() & settings.session_option.keys()

    def _limit(self, fixes: Sequence[Fix]) -> float:
        given = self._waves.search.max_error
        lossy = any(fix.safety is Safety.LOSSY for fix in fixes)
        return min(ROUNDING, math.inf if given is None else given) if not lossy else given or 0.0

    def _is_within(self, fixes: Sequence[Fix], plan: Plan) -> bool:
        error = plan.measurement.output_error
        return error is not None and error <= self._limit(fixes)

    def _why_not(self, fix: Fix, is_first: bool) -> str:
        if fix.safety is Safety.LOSSY and self._waves.search.max_error is None:
            return "needs --max-error"
        for finer in filter(None, map(self.attempts.get, fix.coarser_than)):
            if finer.status is Outcome.OVER_LIMIT:
                return f"{finer.fix} was already over the error limit"
        in_time = self._waves.has_time() if not fix.cure else self._may_build()
        # Unless the user set the budget, a slow model may overrun it to try the likeliest cure.
        in_time |= is_first and bool(fix.cure or fix.shares_cache) and self._settings.budget is None
        return "" if in_time and not self._waves.search.too_busy else OUT_OF_TIME

    def _may_build(self) -> bool:
        return self._waves.before(DECODER_BUILD_SHARE if self._plain.loop else BUILD_SHARE)

    def _built(self, fix: Fix) -> Plan:
        plan = self._plan(fixes := self._with(fix))
        found = plan.measurement
        errors: dict[str, Any] = {
            "output_error": found.output_error,
            "error_samples": found.error_samples,
        }
        if not found.may_run:
            self._note(fix, Outcome.FAILED, found.reason)
        elif fix.safety is Safety.UNSAFE:
            reason = "it changes what the model returns"
            self._note(fix, Outcome.OVER_LIMIT, reason)
        elif not self._is_within(fixes, plan):
            error = error_text(found.output_error, found.error_samples)
            self._note(fix, Outcome.OVER_LIMIT, f"{error} is over {self._limit(fixes):g}", **errors)
        else:
            self._note(fix, Outcome.NO_GAIN, **errors)
        return plan

    def _stage(self, fixes: list[Fix]) -> None:
        built: list[tuple[Fix, Plan]] = []
        to_mix = []
        for fix in self._applicable(fixes):
            if reason := self._why_not(fix, not built):
                self._note(fix, Outcome.NOT_TRIED, reason)
                continue
            built.append((fix, self._built(fix)))
            if fix.imitate and self.attempts[fix.name].status is Outcome.OVER_LIMIT:
                to_mix.append(built[-1])
            # Mixing takes long, so once some fix meets the limit, the others get their turn first.
            if to_mix and all(
                self.attempts[f.name].status is not Outcome.NO_GAIN for f, _ in built
            ):
                built += self._mixed(*to_mix.pop())
        built += [mixture for each in to_mix for mixture in self._mixed(*each)]
        self._waves.keep([plan.measurement for _, plan in built if not plan.measurement.may_run])
        if built := [(fix, plan) for fix, plan in built if plan.measurement.may_run]:
            self._combine(self._winners(built))

    def _mixed(self, fix: Fix, whole: Plan) -> list[tuple[Fix, Plan]]:
        """The fix again, with the layers that cause its error left in float."""
        model = self._fixer.model(self._plain, self._with(fix)[:-1])
        layers = self.attempts[fix.name].layers

        def time_ms(layer: str) -> float:
            times = times_of(self._tables, 0, [layer])
            return times.layers if times else 1.0

        found = mixed(
            fix,
            whole,
            self._limit([fix]),
            errors=lambda: self._fixer.layer_errors(
                self._plain, model, fix, self._waves.budget_s / 20
            ),
            times_ms=dict(zip(layers, map(time_ms, layers), strict=True)),
            build=self._built,
            has_time=self._may_build,
        )
        if isinstance(found, str):
            self._note(replace(fix, spared=frozenset(layers)), Outcome.NOT_TRIED, found)
            return []
        attempt, spared = self.attempts[found[0].name], found[0].spared
        reason = "; ".join(
            filter(None, [attempt.reason, f"{len(spared)} of {len(layers)} layers stay in float"])
        )
        self._note(found[0], attempt.status, reason, layers=[n for n in layers if n in spared])
        return [found]

    def _against_base(self, built: list[tuple[Fix, Plan]]) -> dict[str, Estimate | None]:
        base, found = self._plan(self._kept), self._waves.found
        self._waves.run([base, *(plan for _, plan in built)], WAVE_SHARE, to_the_end=True)
        ratios = {fix.name: ratio(found[base.case], found[plan.case]) for fix, plan in built}
        for fix, plan in built:
            attempt, own = self.attempts[fix.name], ratios[fix.name]
            if not found[plan.case].may_run:
                self._note(fix, Outcome.FAILED, found[plan.case].reason)
            elif own is None and attempt.status is Outcome.NO_GAIN:
                self._note(fix, Outcome.FAILED, "other programs disturbed too many of its calls")
            elif own:
                figures = {"ratio": own.value, "ratio_low": own.low, "ratio_high": own.high}
                self._note(fix, attempt.status, attempt.reason, **figures)
        return ratios

    def _winners(self, built: list[tuple[Fix, Plan]]) -> list[Fix]:
        """The greatest gain first."""
        ratios = self._against_base(built)
        able = [(f, plan) for f, plan in built if self.attempts[f.name].status is Outcome.NO_GAIN]
        values = {name: each.value if each else 1.0 for name, each in ratios.items()}
        slight = [
            (fix, plan)
            for fix, plan in able
            if verdict(ratios[fix.name]) == "faster" and values[fix.name] * LUCK > 1
        ]
        if slight and self._waves.has_time():
            ratios |= self._against_base(slight)
        winners, base = [], self._waves.found[self._plan(self._kept).case]
        for fix, plan in able:
            found = verdict(ratios[fix.name])
            before_ms, after_ms = base.load_ms or 0, self._waves.found[plan.case].load_ms or 0
            if fix.for_load:
                loads = f"it loads in {number(after_ms)} ms against {number(before_ms)}"
                self._note(fix, Outcome.NO_GAIN, loads)
            harmless = found != "slower" or values[fix.name] < LUCK
            before, after = (
                excesses(each, self._waves.search).get("--max-memory", 0)
                for each in (base, self._waves.found[plan.case])
            )
            if after > max(before, 1):
                self._note(fix, Outcome.NO_GAIN, "it goes over --max-memory")
            elif before > max(after * MEMORY_GAIN, 1) or before > 1 >= after:
                self._note(fix, Outcome.NO_GAIN, f"it needs {1 - after / before:.0%} less memory")
                winners.append(fix)
            elif found == "faster" or (
                fix.for_load and harmless and after_ms * LOAD_GAIN < before_ms
            ):
                winners.append(fix)
            elif fix.shares_cache and values[fix.name] < 1:
                # It only takes work away, and more of it as the context grows.
                winners.append(fix)
            elif fix.enables:
                self._enabling.append(fix)
        return sorted(winners, key=lambda fix: values[fix.name])

    def _combine(self, winners: list[Fix]) -> None:
        if not winners:
            return
        first, *others = winners
        for fix in (fix for fix in others if fix.lowers_to):
            parts = [self.attempts[fix.name].reason, f"{first.name} was faster"]
            self._note(fix, Outcome.NO_GAIN, "; ".join(filter(None, parts)))
        self._kept = self._with(first)
        if not (others := [fix for fix in others if not fix.lowers_to]):
            return
        alone, together = self._plan(self._kept), self._plan(fixes := [*self._kept, *others])
        reason = together.measurement.reason or "the outputs went over the error limit"
        if together.measurement.may_run and self._is_within(fixes, together):
            self._waves.run([alone, together], WAVE_SHARE, to_the_end=True)
            found = [self._waves.found[plan.case] for plan in (alone, together)]
            sizes = [excesses(each, self._waves.search).get("--max-memory", 0) for each in found]
            wanted = verdict(ratio(*found)) != "slower" or sizes[0] > max(sizes[1], 1)
            if found[1].may_run and wanted and sizes[1] <= max(sizes[0], 1):
                self._kept = fixes
                return
            reason = found[1].reason or "it was slower, or needed more memory"
        for fix in others:
            self._note(fix, Outcome.NO_GAIN, f"together with {first.name}, {reason}")

    def outcomes(self, best: Case | None) -> list[Attempt]:
        """A fix is only kept if it is in the winner that was confirmed."""
        for fix in self._kept:
            attempt = self.attempts[fix.name]
            if best and fix.name in best.fixes:
                needed = "another fix needs it" if fix in self._enabling else ""
                self._note(fix, Outcome.KEPT, attempt.reason or needed)
            else:
                self._note(fix, Outcome.NO_GAIN, "it won its trial, but not the whole search")
        return list(self.attempts.values())
