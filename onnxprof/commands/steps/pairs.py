"""Times pairs of cases in blocks of rounds, with new workers for each block.

One process can run the same model a percent or two faster than another, and stay so for as long
as it lives. Only starting both again reveals that, so a ratio's interval is taken over blocks.
"""

from collections.abc import Sequence
from dataclasses import replace

from onnxprof.analysis.statistics import SETTLED_WIDTH, all_calls, ratio
from onnxprof.commands.steps.cases import Keep, measure_cases
from onnxprof.measure.context import Context
from onnxprof.measure.plan import Plan
from onnxprof.measure.turns import Schedule
from onnxprof.results.recording import Measurement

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
    plans: Sequence[Plan], schedule: Schedule, context: Context, keep: Keep, least_calls: int = 0
) -> list[Measurement]:
    """A measurement for each plan. The plans are A and B of the first pair, then of the next."""
    started = context.clock()
    found = [plan.measurement for plan in plans]
    blocks = min(schedule.runs, SETTLED_BLOCKS) if schedule.runs else MAX_BLOCKS
    for block in range(blocks):
        pairs = [(a, a + 1) for a in range(0, len(plans), 2)]
        pairs = [(a, b) for a, b in pairs if found[a].may_run and found[b].may_run]
        # Neither side should always be the one that is loaded first.
        order = [index for pair in pairs for index in pair[:: -1 if block % 2 else 1]]

        def keep_block(newest: list[Measurement], order: list[int] = order) -> None:
            for index, measurement in zip(order, newest, strict=True):
                found[index] = measurement
            keep(found)

        def progress(text: str, _: float | None, block: int = block) -> None:
            spent = (context.clock() - started) / schedule.budget_s
            done = block / blocks if schedule.runs else min(spent, 1)
            context.progress(f"Block {block + 1}: {text}", done)

        measure_cases(
            [plans[index].knowing(found[index]) for index in order],
            replace(_for_block(schedule, block, blocks), origin_s=started),
            replace(context, progress=progress),
            keep_block,
        )
        estimates = [ratio(found[a], found[b]) for a, b in pairs]
        tight = block + 1 >= SETTLED_BLOCKS and all(
            e and e.width <= SETTLED_WIDTH for e in estimates
        )
        over = block + 1 >= MIN_BLOCKS and context.clock() - started >= schedule.budget_s
        calls = (len(all_calls(found[index])) for index in order)
        if not pairs or (not schedule.runs and (tight or over) and min(calls) >= least_calls):
            break
    return found


def _for_block(schedule: Schedule, block: int, blocks: int) -> Schedule:
    return replace(
        schedule,
        budget_s=schedule.budget_s * (1 / PLANNED_BLOCKS if block else TRACED_SHARE),
        runs=schedule.runs and schedule.runs // blocks + (block < schedule.runs % blocks),
        traced=block == 0,
        min_rounds=ROUNDS_PER_BLOCK,
        together=2,
        block=block,
    )
