"""Searches the settings for the best one within the user's limits, then confirms it afresh.

The search goes in waves. The first tries every setting at the smallest batch. Later ones try
fixes, and then larger batches of the leaders. The best so far runs again in each wave, so that only
cases that took turns are ever compared.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from msgspec import structs

from onnxprof.analysis.limits import (
    TIE,
    clear_losers,
    cost_ms,
    drift_note,
    excess,
    is_untold,
)
from onnxprof.analysis.statistics import (
    P95_CALLS,
    is_busy,
    latency,
    per_sample_ratio,
    ratio,
    settled,
    verdict,
)
from onnxprof.commands.steps.capacity import capacity
from onnxprof.commands.steps.cases import measure_cases
from onnxprof.commands.steps.fixing import FixSearch
from onnxprof.commands.steps.pairs import measure_pairs
from onnxprof.commands.steps.run import Run, stem
from onnxprof.commands.steps.waves import CONFIRM_SHARE, Waves
from onnxprof.errors import InputError
from onnxprof.fixes.catalogue import FIXES
from onnxprof.measure.host import working_host
from onnxprof.measure.plan import Plan
from onnxprof.measure.providers import is_cpu, provider_named
from onnxprof.measure.recipe import BESIDE
from onnxprof.measure.turns import MIN_ROUNDS
from onnxprof.model.model import load_whole, save_whole
from onnxprof.model.op_types import family
from onnxprof.prepare.planner import Planner
from onnxprof.prepare.planners import planner_for
from onnxprof.results.case import Case
from onnxprof.results.recording import Recording, Search, new_recording
from onnxprof.results.settings import Settings, pick
from onnxprof.sources.resolving import resolve_each

GOALS = ("throughput", "latency", "capacity")
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
BATCHES_PER_WAVE = 3
LEADERS = 2
# With many samples, a setting's turn takes about this long.
PASS_S = 0.15
# The shares of the budget for the first wave, and for each later one.
FIRST_SHARE, WAVE_SHARE = 0.1, 0.15
CONFIRMATIONS = 3
# When time is short, no batch is tried whose calls could each take more of the budget than this.
CALL_SHARE = 0.02
# TF32 and another order of summing move outputs by about this much.
TWEAK_ERROR, TWEAK_ERROR_FACTOR = 1e-3, 2


def tune(
    run: Run,
    model: Any,
    settings: Settings,
    asked: Mapping[str, Any],
    examples: Any = None,
) -> Recording:
    """`asked` has the goal and the limits, under the names of the fields of `Search`."""
    recording = new_recording("tune", settings)
    recording.search = search = _checked_search(settings, **asked)
    with run.saving(recording, f"tune-{stem(model)}", [model]) as context:
        # Callers are only added at the end, to the setting that has won.
        host = working_host(structs.replace(settings, workers=()), context)
        (source,) = recording.sources = resolve_each([model], settings, context, examples)
        host.describe_in(recording)
        with planner_for(source, host, all_errors=True, pass_s=PASS_S) as planner:
            _check_one_workload(planner)
            winner = _Tuner(recording, search, planner).winner()
        if winner:
            own = winner.runs is planner.model and source.given
            search.changed_model = not (own and planner.model.loads_as_given)
            _hand_over(run, search, winner, context.scratch)
    return recording


def _hand_over(run: Run, search: Search, winner: Plan, scratch: Path) -> None:
    """The recipe that was measured, with lasting paths in the place of temporary ones."""
    recipe, model = winner.recipe, winner.runs.source.absolute()
    if search.changed_model:
        run.files += save_whole(load_whole(winner.runs), scratch / "best.onnx")
        model = Path(f"{BESIDE}best.onnx")
    options = {
        key: f"{BESIDE}cache" if text.startswith(str(scratch)) else text
        for key, text in recipe.provider_options.items()
    }
    recipe = replace(recipe, model=model, data_folder=None, provider_options=options)
    search.code, search.module = recipe.code(), recipe.module()
    if workers := winner.case.workers:
        line = f"WORKERS = {workers}  # Call the one session from this many threads."
        search.code, search.module = f"{search.code}\n{line}", f"{search.module}\n\n{line}\n"


def _checked_search(settings: Settings, goal: str, **limits: float | None) -> Search:
    (chosen,) = pick("--goal", goal, GOALS)
    search = Search(cast(Any, chosen), **limits)  # type: ignore[arg-type]
    for flag, limit, unit in (
        ("--max-p95", search.max_p95_ms, "ms"),
        ("--max-p99", search.max_p99_ms, "ms"),
        ("--max-memory", search.max_memory_mb, "MB"),
    ):
        if limit is not None and not 0 < limit < math.inf:
            kind = "time" if unit == "ms" else "size"
            raise InputError(f"{flag} must be a {kind} above 0, not {limit:g} {unit}.")
    if search.max_error is not None and not 0 <= search.max_error < math.inf:
        raise InputError(f"--max-error must be 0 or more, not {search.max_error:g}.")
    if settings.precision and search.max_error is None:
        raise InputError("Changing --precision changes the outputs. Say how far with --max-error.")
    if (chosen == "capacity") != bool(search.max_p99_ms):
        raise InputError(
            "--goal capacity and --max-p99 go together. Give both, as in --max-p99 50ms."
        )
    if settings.rate or (settings.workers and chosen != "capacity"):
        raise InputError(
            "tune finds the rate itself. Use --goal capacity, which --workers narrows."
        )
    if settings.runs and chosen == "capacity":
        raise InputError("A rate must hold for some time. Give --budget in the place of --runs.")
    if settings.generate and chosen == "capacity":
        raise InputError("--generate is timed by itself. Drop it, or choose another --goal.")
    return search


def _check_one_workload(planner: Planner) -> None:
    if len(planner.host.settings.generate) > 1:
        raise InputError("tune needs one workload. Give --generate one number.")
    if len(points := planner.points()) > 1:
        lengths = [n for n, role in planner.inputs.roles.items() if role in ("past", "sequence")]
        flags = " and ".join(f"--dim {name}=N" for name in lengths)
        hint = (
            f"--generate N, or {flags}"
            if points[-1].phase == "decode"
            else "one size for each --dim"
        )
        raise InputError(f"tune needs one workload, and this has {len(points)}. Give {hint}.")


class _Tuner:
    def __init__(self, recording: Recording, search: Search, planner: Planner) -> None:
        self.recording, self.search, self.planner = recording, search, planner
        self.context = planner.host.context
        self.waves = Waves(recording, search, self.context)
        self.plans, self.found = self.waves.plans, self.waves.found
        self._fixes: FixSearch | None = None

    def winner(self) -> Plan | None:
        """None if no setting meets the limits."""
        asked = sorted(self.planner.inputs.batches())
        smallest = asked[:1] or list(filter(None, [self.planner.smallest_batch()]))
        first = self._plan(smallest, self._precisions())
        default = next((plan.case for plan in first if plan.measurement.may_run), None)
        order = self.waves.run(first, FIRST_SHARE)
        if default is None or not order:
            return None
        order = order if self.search.too_busy else self._fixed(order)
        larger = asked[1:] or [batch for batch in BATCHES if batch > (default.batch or 1)]
        # Sequences that are generated together must start together, so that is only done if asked.
        grows = len(asked) > 1 if default.generate else len(asked) != 1
        if self.search.goal == "throughput" and grows and not self.search.too_busy:
            order = self._grow(order, larger)
        order = order if self.search.too_busy else self._tweak(order)
        if self.search.goal == "capacity" and not self.search.too_busy:
            default, best = self._capacity(default, order)
            self._record(default, best)
            return self.plans[best] if best else None
        order = order if self.search.too_busy else self._second_look(order, default)
        best = None if self.search.too_busy else self._confirm(default, order)
        self._record(default, best)
        return self.plans[best] if best else None

    def _precisions(self) -> list[str]:
        own, others = self.planner.model.precision, list(self.recording.settings.precision)
        if not others and self.search.max_error is not None and own == "fp32":
            # The CPU's lower precisions are tried as fixes.
            providers = (provider_named(n) for n in self.planner.host.working if not is_cpu(n))
            others = sorted({p for each in providers for p in each.precisions}, reverse=True)
        return list(dict.fromkeys([own, *others]))

    def _plan(self, batches: list[int], precisions: Iterable[str]) -> list[Plan]:
        cores = self.planner.host.machine.cores
        threads = (cores, *(2**n for n in range(10) if 2**n < cores))
        # The last level only changes the layout of convolutions, and a decoder has none.
        levels = ("all",) if self.recording.settings.generate else ("all", "extended")
        plans = self.planner.plans(batches, precisions, threads=threads, opt=levels)
        return [plan for plan in plans if self._is_worth_trying(plan.case)]

    def _is_worth_trying(self, case: Case) -> bool:
        """What the user asked for always is. Threads and the CPU's layouts mean little on a GPU."""
        provider, settings = provider_named(case.provider), self.recording.settings
        usual = case.precision in (self.planner.model.precision, *provider.precisions)
        if not provider.asynchronous:
            return bool(usual or settings.precision)
        threads = settings.threads or case.threads == self.planner.host.machine.cores
        return bool(
            (usual or settings.precision) and threads and (settings.opt or case.opt == "all")
        )

    def _fixed(self, order: list[Case]) -> list[Case]:
        """With the leader's best fixes in front. They can change which thread count is best."""
        own = self.planner.model.precision
        if (plain := next((case for case in order if case.precision == own), None)) is None:
            return order
        self._fixes = FixSearch(self.waves, self.planner, self.plans[plain])
        if not (best := self._fixes.best()).case.fixes:
            return order
        rivals = [self.plans[order[0]]] if order[0] != plain else []
        if best.runs is not self.plans[plain].runs and self.waves.has_time():
            others = [
                c
                for c in order
                if c != plain and structs.replace(c, threads=plain.threads) == plain
            ]
            rivals += [self._fixes.again(self.plans[case], best.case) for case in others]
        wave = self.waves.run([best, *rivals], FIRST_SHARE) if rivals else [best.case]
        return wave + [case for case in order if case not in wave]

    def _at_batches(self, sizes: list[int], settings: set[Case]) -> list[Plan]:
        own, plans = self.planner.model.precision, []
        for setting in sorted(settings, key=repr):
            plain = (
                structs.replace(setting, fixes=(), options=(), precision=own)
                if setting.fixes
                else setting
            )
            found = [
                p for p in self._plan(sizes, [plain.precision or ""]) if _setting(p.case) == plain
            ]
            plans += [self._fixes.again(p, setting) for p in found] if self._fixes else found
        return list(map(self._within_memory, plans))

    def _within_memory(self, plan: Plan) -> Plan:
        """A lower precision can need less than the estimate, which is that of the original."""
        size_mb, limit_mb = plan.least_bytes / 1e6, self.search.max_memory_mb or math.inf
        if size_mb <= limit_mb or plan.case.precision != self.planner.model.precision:
            return plan
        reason = f"it would need about {size_mb:,.0f} MB, which is over --max-memory"
        return plan.knowing(plan.measurement.skipped(reason))

    def _grow(self, order: list[Case], batches: list[int]) -> list[Case]:
        # A GPU can trail at the smallest batch and lead later, so each GPU's best goes on.
        within = list(filter(self.waves.meets, order))
        on_devices = {
            c.provider: c for c in reversed(within) if provider_named(c.provider).asynchronous
        }
        behind = {m.case for m in clear_losers([self.found[case] for case in within], self.search)}
        near = [case for case in within[:LEADERS] if case not in behind]
        leaders = set(map(_setting, [*near, *on_devices.values()]))
        deadline = self.waves.started + self.waves.budget_s * (1 - CONFIRM_SHARE - WAVE_SHARE)
        # Batching can gain far more than any setting, so one wave may use all the time left.
        last_chance = self.waves.started + self.waves.budget_s
        while batches and leaders and self.context.clock() < max(deadline, last_chance):
            sizes = batches[:BATCHES_PER_WAVE]
            if self.context.clock() + self.waves.last_s > deadline:
                sizes = self._spread(batches, order[0]) or sizes[:1]
            batches, last_chance = [batch for batch in batches if batch not in sizes], deadline
            plans = self._at_batches(sizes, leaders)
            if not any(plan.measurement.may_run for plan in plans):
                self.recording.note(
                    f"Larger batches were not tried: {plans[0].measurement.reason}."
                )
                return order
            wave = self.waves.run([self.plans[order[0]], *plans], WAVE_SHARE)
            order = wave + [case for case in order if case not in wave]
            leaders = {setting for setting in leaders if self._still_gaining(setting, wave, sizes)}
        if batches:
            why = "--budget ran out" if leaders else "smaller ones broke a limit or gained nothing"
            if not leaders and any(map(is_untold, self.found.values())):
                why = "the machine was too busy to judge smaller ones"
            which = ", ".join(map(str, batches))
            if batches[0] > max(case.batch or 1 for case in self.found):
                which = f"from {batches[0]} up"
            self.recording.note(f"Batches {which} were not tried: {why}.")
        return order

    def _spread(self, batches: list[int], leader: Case) -> list[int]:
        """For what may be the last wave: every second size, as far as its calls are affordable."""
        estimate = latency(self.found[leader])
        sample_s = (estimate.value if estimate else 0) / 1e3 / (leader.batch or 1)
        sizes = batches[1::2][:BATCHES_PER_WAVE]
        return [size for size in sizes if size * sample_s <= self.waves.budget_s * CALL_SHARE]

    def _still_gaining(self, setting: Case, wave: list[Case], sizes: list[int]) -> bool:
        ends = [structs.replace(setting, batch=size) for size in (sizes[0], sizes[-1])]
        if not all(case in wave for case in ends) or not self.waves.meets(ends[1]):
            return False
        smallest, largest = (cost_ms(self.found[case], self.search) for case in ends)
        return largest * TIE < smallest < math.inf

    def _tweak(self, order: list[Case]) -> list[Case]:
        """Try a provider's options on its best case: each alone, then all that helped together."""
        best = {
            case.provider: case for case in reversed(order) if provider_named(case.provider).tweaks
        }
        for base in best.values():
            families = {family(node.op) for node in self.plans[base].runs.graph.nodes}
            options = [
                (tweak.key, tweak.value)
                for tweak in provider_named(base.provider).tweaks
                if tweak.needs in ("", *families)
                if tweak.key not in self.recording.settings.provider_option
            ]
            if not self.waves.has_time():
                untried = ", ".join(key for key, _ in options)
                self.recording.note(
                    f"{base.provider}'s options {untried} were not tried: --budget ran out."
                )
                continue
            order = self._with_tweaks(order, base, [[option] for option in options])
            helped = [case for case in order if case.tweaks and case.provider == base.provider]
            if len(helped) > 1 and self.waves.has_time():
                order = self._with_tweaks(order, base, [[case.tweaks[0] for case in helped]])
        return order

    def _with_tweaks(self, order: list[Case], base: Case, sets: list[list[Any]]) -> list[Case]:
        plans = [self.planner.tweaked(self.plans[base], each) for each in sets]
        # Without --max-error, an option must not take the outputs much further than they were.
        allowed = TWEAK_ERROR_FACTOR * (self.found[base].output_error or 0) + TWEAK_ERROR
        for index, plan in enumerate(plans):
            if (
                self.search.max_error is None
                and (error := plan.measurement.output_error or 0) > allowed
            ):
                reason = f"its outputs are off by {error:.2g}; allow that with --max-error"
                plans[index] = plan.knowing(plan.measurement.skipped(reason))
        leaders = [self.plans[case] for case in dict.fromkeys([base, order[0]])]
        wave = self.waves.run([*leaders, *plans], WAVE_SHARE)
        # An option complicates the user's code, so it only stays in the running if it surely helps.
        kept = [
            case
            for case in wave
            if not case.tweaks
            or not self.waves.meets(base)
            or verdict(ratio(self.found[base], self.found[case])) == "faster"
        ]
        return kept + [case for case in order if case not in wave]

    def _at_threads(self, case: Case, threads: int | None) -> Plan | None:
        """None unless the first wave had that many."""
        if (other := structs.replace(case, threads=threads)) in self.plans:
            return self.plans[other]
        plain = structs.replace(other, fixes=(), options=(), precision=self.planner.model.precision)
        if self._fixes and other.fixes and plain in self.plans:
            return self._fixes.again(self.plans[plain], other)
        return None

    def _capacity(self, default: Case, order: list[Case]) -> tuple[Case, Case | None]:
        leader, cores = order[0], self.planner.host.machine.cores
        on_device, settings = provider_named(leader.provider).asynchronous, []
        for threads in sorted({case.threads or 1 for case in self.plans}):
            usual = {1, 2, 4} if on_device else {max(cores // threads, 1), 2}
            if (plan := self._at_threads(leader, threads)) and plan.measurement.may_run:
                settings += [(plan, count) for count in self.recording.settings.workers or usual]
        if excess(self.found[leader], self.search) > 1:
            return default, None
        return capacity(self.waves, settings, self.plans[default])

    def _second_look(self, order: list[Case], default: Case) -> list[Case]:
        """A spell in which one core is slow makes fewer threads win, so they must win twice."""
        if order[0].threads == default.threads or not self.waves.has_time():
            return order
        if not (rival := self._at_threads(order[0], default.threads)):
            return order
        wave = self.waves.run([self.plans[order[0]], rival], FIRST_SHARE)
        return wave + [case for case in order if case not in wave]

    def _confirm(self, default: Case, order: list[Case]) -> Case | None:
        """Measure the leaders against the default, until one still meets the limits."""
        searched = dict(self.found)
        for candidate in list(filter(self.waves.meets, order))[:CONFIRMATIONS]:
            cases = dict.fromkeys([default, candidate])
            plans = [self.plans[case] for case in cases if self.found[case].may_run]
            schedule = self.waves.schedule(CONFIRM_SHARE)
            calls = MIN_ROUNDS if default.generate and not self.search.max_p95_ms else P95_CALLS
            if len(plans) < 2:
                schedule = replace(schedule, min_rounds=calls, settled=settled)
                measure_cases(plans, schedule, self.context, self.waves.keep)
            else:
                measure_pairs(plans, schedule, self.context, self.waves.keep, calls)
            both = self.found[default], self.found[candidate]
            compared = per_sample_ratio if self.search.goal == "throughput" else ratio
            found = verdict(compared(*both))
            undecided = len(plans) == 2 and found == "inconclusive" and is_busy(*both)
            if undecided or any(map(is_untold, both)):
                self.search.too_busy = True
                return None
            if not self.waves.meets(candidate):
                continue
            for_load = any(FIXES[key].for_load for key in candidate.fixes if key in FIXES)
            wins = found == "faster" or (for_load and found != "slower")
            best = candidate if wins or not self.waves.meets(default) else default
            if best == candidate and (note := drift_note(searched[best], self.found[best])):
                self.recording.note(note)
            return best
        return default if self.waves.meets(default) else None

    def _record(self, default: Case, best: Case | None) -> None:
        cases = list(self.found)
        self.search.default = cases.index(default)
        self.search.attempts = self._fixes.outcomes(best) if self._fixes else []
        if best:
            self.search.best = cases.index(best)
        elif not self.search.too_busy:
            misses = {i: excess(m, self.search) for i, m in enumerate(self.recording.measurements)}
            over = [index for index, miss in misses.items() if 1 < miss < math.inf]
            self.search.nearest_miss = min(over, key=misses.__getitem__, default=None)


def _setting(case: Case) -> Case:
    return structs.replace(case, batch=None)
