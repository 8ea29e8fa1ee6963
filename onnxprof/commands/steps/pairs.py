"""Times pairs of cases in blocks of rounds, with new workers for each block.

One process can run the same model a percent or two faster than another, and stay so for as long
as it lives. Only starting both again reveals that, so a ratio's interval is taken over blocks.
"""

from collections.abc import Sequence
from dataclasses import replace

from onnxprof.analysis.statistics import SETTLED_RATIO, all_calls, ratio
from onnxprof.commands.steps.cases import Keep, keeping
from onnxprof.measure.case_workers import CaseWorkers
from onnxprof.measure.context import Context
from onnxprof.measure.plan import Plan
from onnxprof.measure.turns import Schedule, measure
from onnxprof.results.recording import Measurement

# The fewest blocks that give an interval, and the number wanted where no budget was given.
LEAST_BLOCKS, MIN_BLOCKS = 2, 4
# The interval is not trusted to be tight before this many.
SETTLED_BLOCKS = 6
MAX_BLOCKS = 24
# Blocks are sized so that about this many fit the budget.
PLANNED_BLOCKS = 16
ROUNDS_PER_BLOCK = 3


def measure_pairs(
    plans: Sequence[Plan], schedule: Schedule, context: Context, keep: Keep, least_calls: int = 0
) -> list[Measurement]:
    """A measurement for each plan. The plans are A and B of the first pair, then of the next."""
    started = context.clock()
    cases = [CaseWorkers(plan, schedule.traced, schedule.warmup, restarts=True) for plan in plans]
    blocks = min(schedule.runs, SETTLED_BLOCKS) if schedule.runs else MAX_BLOCKS
    with keeping(cases, context, keep) as saving:
        for block in range(blocks):
            pairs = [
                (a, b)
                for a, b in zip(cases[::2], cases[1::2], strict=True)
                if all(m.may_run and not m.overload for m in (a.measurement, b.measurement))
            ]
            # Neither side should always be the one that is loaded first.
            order = [case for pair in pairs for case in pair[:: -1 if block % 2 else 1]]

            def progress(text: str, _: float | None, block: int = block) -> None:
                spent = (context.clock() - started) / schedule.budget_s
                done = block / blocks if schedule.runs else min(spent, 1)
                context.progress(f"Block {block + 1}: {text}", done)

            block_started = context.clock()
            own = replace(_for_block(schedule, block, blocks), origin_s=started)
            measure(order, own, replace(saving, progress=progress))
            # The next block is not started unless it will end in time.
            late = 2 * context.clock() - block_started > started + schedule.budget_s
            enough = all(len(all_calls(case.measurement)) >= least_calls for case in order)
            found = [(a.measurement, b.measurement) for a, b in pairs]
            if not pairs or (enough and _may_stop(found, schedule, block + 1, late)):
                break
    return [case.measurement for case in cases]


def _for_block(schedule: Schedule, block: int, blocks: int) -> Schedule:
    return replace(
        schedule,
        budget_s=schedule.budget_s / PLANNED_BLOCKS,
        runs=schedule.runs and schedule.runs // blocks + (block < schedule.runs % blocks),
        min_rounds=ROUNDS_PER_BLOCK,
        together=2,
        block=block,
    )


def _may_stop(
    pairs: list[tuple[Measurement, Measurement]], schedule: Schedule, blocks: int, late: bool
) -> bool:
    if schedule.runs:
        return False
    if late and blocks >= (LEAST_BLOCKS if schedule.strict else MIN_BLOCKS):
        return True
    estimates = [ratio(a, b) for a, b in pairs]
    return blocks >= SETTLED_BLOCKS and all(e and e.width <= SETTLED_RATIO for e in estimates)
