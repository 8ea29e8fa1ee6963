"""Times pairs of cases in blocks of rounds, with new workers for each block.

One process can be a percent or two luckier than another for as long as it lives. Only starting
both again shows that, so a ratio's interval is taken over blocks.
"""

from collections.abc import Sequence
from dataclasses import replace

from onnxprof.analysis.statistics import SETTLED_WIDTH, ratio
from onnxprof.commands.steps.cases import Job, run_jobs
from onnxprof.measure.turns import Bench, Schedule

MIN_BLOCKS = 4
# The interval is not trusted to be tight before this many.
SETTLED_BLOCKS = 6
MAX_BLOCKS = 24
# Blocks are sized so that about this many fit the budget.
PLANNED_BLOCKS = 16
# The first block is longer, since it alone is traced.
TRACED_SHARE = 0.2
ROUNDS_PER_BLOCK = 3


def measure_pairs(
    pairs: Sequence[tuple[Job, Job]], schedule: Schedule, bench: Bench, least_calls: int = 0
) -> None:
    started = bench.clock()
    blocks = min(schedule.runs, SETTLED_BLOCKS) if schedule.runs else MAX_BLOCKS
    for block in range(blocks):
        live = [
            pair for pair in pairs if all(j.task and j.measurement.status != "failed" for j in pair)
        ]
        # Neither side should always be the one that is loaded first.
        jobs = [job for pair in live for job in pair[:: -1 if block % 2 else 1]]
        for job in jobs if block else ():
            job.task = job.task and replace(job.task, nodes=None)
        own = replace(
            schedule,
            budget_s=schedule.budget_s * (1 / PLANNED_BLOCKS if block else TRACED_SHARE),
            runs=schedule.runs and schedule.runs // blocks + (block < schedule.runs % blocks),
            min_rounds=ROUNDS_PER_BLOCK,
            together=2,
            block=block,
            origin_s=started,
        )

        def progress(text: str, _: float | None, block: int = block) -> None:
            spent = (bench.clock() - started) / schedule.budget_s
            bench.progress(
                f"Block {block + 1}: {text}", block / blocks if schedule.runs else min(spent, 1)
            )

        run_jobs(jobs, own, replace(bench, progress=progress))
        estimates = [ratio(a.measurement, b.measurement) for a, b in live]
        tight = block + 1 >= SETTLED_BLOCKS and all(
            e and e.width <= SETTLED_WIDTH for e in estimates
        )
        over = block + 1 >= MIN_BLOCKS and bench.clock() - started >= schedule.budget_s
        calls = (sum(len(turn.calls_ms) for turn in job.measurement.turns) for job in jobs)
        if not live or (not schedule.runs and (tight or over) and min(calls) >= least_calls):
            return
