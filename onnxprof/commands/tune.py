"""Searches the settings for the best one within the user's limits, then confirms it afresh.

The search goes in waves. The first tries every setting at the smallest batch, and later ones try
larger batches of the leaders. The best so far runs again in each wave, so that only cases that
took turns are ever compared.
"""

from collections.abc import Iterable
from dataclasses import replace

from msgspec import structs

from onnxprof.analysis.limits import cost_ms, drift_note, excess
from onnxprof.analysis.statistics import P95_CALLS, per_sample_ratio, ratio, verdict
from onnxprof.commands.steps.cases import Job, run_jobs
from onnxprof.commands.steps.pairs import measure_pairs
from onnxprof.errors import InputError
from onnxprof.measure.host import Host
from onnxprof.measure.turns import Schedule
from onnxprof.prepare.planning import Subject
from onnxprof.results.case import Case
from onnxprof.results.recording import Measurement, Recording, Search

DEFAULT_BUDGET_S = 120.0
BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
BATCHES_PER_WAVE = 3
LEADERS = 2
# Of the budget: the first wave, each later one, and a confirmation.
FIRST_SHARE, WAVE_SHARE, CONFIRM_SHARE = 0.2, 0.15, 0.2
CONFIRMATIONS = 3
# After a few rounds, a case this much worse than the best, or over a limit, has clearly lost.
LOSER_ROUNDS, LOSER_FACTOR = 3, 1.3
# Within this factor of the best, the simpler setting wins.
TIE = 1.03


def tune(recording: Recording, host: Host) -> Job | None:
    """Returns the winner's job, if any setting meets the limits."""
    settings, search = recording.settings, recording.search
    assert search
    host.enter(recording)
    cores = host.machine.cores
    host.threads = settings.threads or tuple(
        dict.fromkeys([cores, *(2**n for n in range(10) if 2**n < cores)])
    )
    host.opts = settings.opt or ("all", "extended")
    with Subject(recording.sources[0], host) as subject:
        if len(points := subject.planner.points()) > 1:
            names = " and ".join(
                f"--dim {n}=N"
                for n, r in subject.planner.roles.items()
                if r in ("past", "sequence")
            )
            hint = names if points[0].phase else "one size for each --dim"
            raise InputError(f"tune needs one workload, and this has {len(points)}. Give {hint}.")
        return _Tuner(recording, search, subject).run()


class _Tuner:
    def __init__(self, recording: Recording, search: Search, subject: Subject) -> None:
        self.recording, self.search, self.subject = recording, search, subject
        self.bench, settings = subject.host.bench, recording.settings
        self.budget_s = settings.budget or DEFAULT_BUDGET_S
        self.started = self.bench.clock()
        self.jobs: dict[Case, Job] = {}
        own = subject.model.precision
        others = ["int8"] + (["fp16"] if subject.host.working != ["cpu"] else [])
        tried = others if search.max_error is not None and own == "fp32" else []
        self.precisions = tuple(dict.fromkeys([own, *(settings.precision or tried)]))

    def run(self) -> Job | None:
        asked = sorted(self.subject.planner.batches())
        first = self.subject.jobs(asked[:1], self.precisions)
        default = next((job for job in first if job.task), None)
        ranked = self._wave(first, FIRST_SHARE)
        if default is None or not ranked:
            return None
        larger = asked[1:] or [b for b in BATCHES if b > (default.measurement.case.batch or 1)]
        if self.search.goal == "throughput" and len(asked) != 1:
            ranked = self._grow(ranked, larger)
        return self._confirm(self.jobs[default.measurement.case], ranked)

    def _fresh(self, job: Job, traced: bool) -> Job:
        """The job with nothing measured yet. It takes its case's place in the recording."""
        old = job.measurement
        new = Measurement(old.case, old.status, old.reason, list(old.notes), inputs=old.inputs)
        new.output_error = old.output_error
        task = job.task and replace(
            job.task, measurement=new, nodes=len(job.runs.graph.nodes) if traced else None
        )
        self.jobs[old.case] = fresh = replace(job, measurement=new, task=task)
        self.recording.measurements = [each.measurement for each in self.jobs.values()]
        return fresh

    def _schedule(self, share: float) -> Schedule:
        settings = self.recording.settings
        first_group = self.recording.next_group()
        return Schedule(
            self.budget_s * share, settings.runs, settings.warmup, first_group=first_group
        )

    def _wave(self, jobs: Iterable[Job], share: float) -> list[Job]:
        """Measure the jobs in turns. Those that ran come back, the best first."""
        schedule = replace(self._schedule(share), retire=self._losers, min_rounds=LOSER_ROUNDS)
        fresh = [self._fresh(job, traced=False) for job in jobs]
        run_jobs(fresh, schedule, self.bench)
        ran = [job for job in fresh if job.measurement.status == "ok"]
        least = min((self._cost(job) for job in ran if self._meets(job)), default=0)
        return sorted(
            ran,
            key=lambda job: (
                max(excess(job.measurement, self.search), 1),
                max(self._cost(job), TIE * least),
                job.measurement.case.batch or 1,
            ),
        )

    def _cost(self, job: Job) -> float:
        return cost_ms(job.measurement, self.search)

    def _meets(self, job: Job) -> bool:
        return excess(job.measurement, self.search) <= 1

    def _losers(self, running: list[Measurement]) -> list[Measurement]:
        if not running or len(running[0].turns) < LOSER_ROUNDS:
            return []
        within = [m for m in running if excess(m, self.search) <= 1]
        least = min((cost_ms(m, self.search) for m in within), default=float("inf"))
        nearest = max(min(excess(m, self.search) for m in running), 1)
        losers = [
            m
            for m in running
            if cost_ms(m, self.search) > LOSER_FACTOR * least
            or excess(m, self.search) > LOSER_FACTOR * nearest
        ]
        # With one case left there is nothing to decide.
        return running if len(running) - len(losers) == 1 else losers

    def _grow(self, ranked: list[Job], batches: list[int]) -> list[Job]:
        # A GPU can trail at the smallest batch and lead later, so each provider's best goes on.
        within = [job for job in ranked if self._meets(job)]
        by_provider = {job.measurement.case.provider: job for job in reversed(within)}
        leaders = {_setting(job) for job in [*within[:LEADERS], *by_provider.values()]}
        while (
            batches
            and leaders
            and self.bench.clock() - self.started < self.budget_s * (1 - CONFIRM_SHARE - WAVE_SHARE)
        ):
            sizes, batches = batches[:BATCHES_PER_WAVE], batches[BATCHES_PER_WAVE:]
            precisions = dict.fromkeys(setting.precision or "" for setting in leaders)
            jobs = [job for job in self.subject.jobs(sizes, precisions) if _setting(job) in leaders]
            if not any(job.task for job in jobs):
                self.recording.note(f"Larger batches were not tried: {jobs[0].measurement.reason}.")
                return ranked
            wave = self._wave([ranked[0], *jobs], WAVE_SHARE)
            cases = {job.measurement.case for job in wave}
            ranked = wave + [job for job in ranked if job.measurement.case not in cases]
            leaders = {setting for setting in leaders if self._still_gaining(setting, wave, sizes)}
        if batches:
            why = "--budget ran out" if leaders else "smaller ones broke a limit or gained nothing"
            self.recording.note(f"Batches from {batches[0]} up were not tried: {why}.")
        return ranked

    def _still_gaining(self, setting: Case, wave: list[Job], sizes: list[int]) -> bool:
        own = {job.measurement.case.batch: job for job in wave if _setting(job) == setting}
        smallest, largest = own.get(sizes[0]), own.get(sizes[-1])
        if not smallest or not largest or not self._meets(largest):
            return False
        return self._cost(largest) * TIE < self._cost(smallest)

    def _confirm(self, default: Job, ranked: list[Job]) -> Job | None:
        winner = None
        for candidate in [job for job in ranked if self._meets(job)][:CONFIRMATIONS]:
            trial = candidate.measurement
            same = candidate.measurement.case == default.measurement.case
            schedule = self._schedule(CONFIRM_SHARE)
            default = self._fresh(default, traced=True)
            candidate = default if same else self._fresh(candidate, traced=True)
            if same:
                run_jobs([default], replace(schedule, min_rounds=P95_CALLS), self.bench)
            else:
                measure_pairs([(default, candidate)], schedule, self.bench, P95_CALLS)
            if self._meets(candidate):
                compared = per_sample_ratio if self.search.goal == "throughput" else ratio
                faster = verdict(compared(default.measurement, candidate.measurement)) == "faster"
                winner = candidate if faster or not self._meets(default) else default
                if winner is candidate and (note := drift_note(trial, winner.measurement)):
                    self.recording.note(note)
                break
        if winner is None and self._meets(default):
            winner = default
        cases = list(self.jobs)
        self.search.default = cases.index(default.measurement.case)
        if winner:
            self.search.best = cases.index(winner.measurement.case)
            self.search.changed_model = winner.runs is not self.subject.model
        else:
            misses = {i: excess(m, self.search) for i, m in enumerate(self.recording.measurements)}
            over = [index for index, miss in misses.items() if 1 < miss < float("inf")]
            self.search.nearest_miss = min(over, key=misses.__getitem__, default=None)
        return winner


def _setting(job: Job) -> Case:
    return structs.replace(job.measurement.case, batch=None)
