"""What a tuned program gained, and what shows that its answers held."""

import math
import statistics
from collections.abc import Iterator

import pandas as pd

from onnxprof.analysis.limits import cost_ratio
from onnxprof.analysis.statistics import Estimate, mean_interval, took_turns, verdict
from onnxprof.analysis.tables import Tables, table
from onnxprof.analysis.wording import drop_text, duration, factor, number, percent
from onnxprof.results import columns
from onnxprof.results.proof import Proof
from onnxprof.results.recording import Recording
from onnxprof.text import counted, some

# With no change in this many lines, the share that changes is under their inverse, 19 times in 20.
RULE_OF_THREE = 3
# So few lines may only say that the program has started and ended.
FEW_LINES = 3


def proof_of(recording: Recording) -> Proof:
    assert recording.proof
    return recording.proof


def time_ratio(proof: Proof) -> Estimate | None:
    """The whole command's time with the winners over that without."""
    ratios = [a / b for a, b in zip(proof.after_s, proof.before_s, strict=True)]
    return mean_interval(ratios) if ratios else None


def replayed_ratio(recording: Recording) -> Estimate | None:
    """Of one model's search: its winner's time over the original's, if the two took turns."""
    search = recording.search
    if not search or search.default is None or search.best in (None, search.default):
        return None
    default, best = (recording.measurements[index or 0] for index in (search.default, search.best))
    return cost_ratio(default, best, search)[0] if took_turns(default, best) else None


def _replayed(recording: Recording) -> tuple[float, Estimate]:
    """The recorded seconds of all calls, and the share of them that the replays leave."""
    assert recording.program
    ratios = {each.sources[0].name: replayed_ratio(each) for each in recording.searches}
    parts = [
        (s.total_ms, ratios.get(s.model) or Estimate(1, 1, 1)) for s in recording.program.sessions
    ]
    total_ms = sum(ms for ms, _ in parts) or 1e-9
    value, low, high = (
        sum(ms * (getattr(ratio, end) or math.nan) for ms, ratio in parts) / total_ms
        for end in ("value", "low", "high")
    )
    return total_ms / 1e3, Estimate(value, low, high) if low < high else Estimate(value)


def checked_by(proof: Proof) -> str:
    """What noticed the spoiled outputs of every changed model."""
    if proof.replayed_only:
        return "replayed calls"
    lines = proof.difference.lines if proof.difference else 0
    used = {"check": bool(proof.check), "output": lines > 0}
    changed = [proof.witnesses[each.model] for each in proof.edits if each.model in proof.witnesses]
    if lines > FEW_LINES:
        changed = [["output"] if each == ["failure"] else each for each in changed]
    # Settings alone change no output, so nothing is spoiled for them.
    seen = [x for x in used if any(x in each for each in changed) or (used[x] and not changed)]
    blind = any(used.keys().isdisjoint(each) for each in changed)
    return " and ".join(seen) if proof.edits and seen and not blind else "nothing"


def program_table(tables: Tables) -> pd.DataFrame:
    proof = proof_of(tables.recording)
    before_s, ratio = proof.usual_s, time_ratio(proof)
    if proof.replayed_only:
        before_s, ratio = _replayed(tables.recording)
    elif ratio:
        before_s = statistics.geometric_mean(proof.before_s)
    elif not proof.edits and not tables.recording.interrupted:
        ratio = Estimate(1)
    compared = proof.difference and proof.difference.lines
    row = {
        "before_s": before_s,
        "after_s": before_s * ratio.value if before_s and ratio else None,
        "ratio": ratio and ratio.value,
        "ratio_low": ratio and ratio.low,
        "ratio_high": ratio and ratio.high,
        "quality_drop": proof.difference.share if proof.difference and compared else None,
        "checked_by": checked_by(proof),
    }
    return table([row], columns.PROGRAM)


def time_sentences(recording: Recording) -> Iterator[str]:
    proof = proof_of(recording)
    if not proof.edits:
        why = "No change was shown to make it faster"
        if recording.interrupted:
            why = "Nothing was proved before the interrupt"
        elif not recording.searches:
            why = "No model could be tuned"
        yield f"{why}, so the program stays as it is."
    elif proof.replayed_only:
        seconds, ratio = _replayed(recording)
        yield (
            f"The proof is on replayed calls only, since {proof.replayed_only}. Its calls took "
            f"{duration(seconds * 1e3)}, and replayed they are {factor(ratio.inverse())} as fast. "
            "The program's own time and answers were not checked."
        )
    elif timed := time_ratio(proof):
        before, after = (
            duration(1e3 * statistics.geometric_mean(x)) for x in (proof.before_s, proof.after_s)
        )
        doubt = "" if verdict(timed) == "faster" else " So few runs cannot tell that from no gain."
        yield (
            f"The whole command takes {after} against {before}: it is {factor(timed.inverse())} as "
            f"fast, over {counted(len(proof.after_s), 'run')} of each in turns.{doubt}"
        )
    else:
        yield "The program was not timed with the winners."
    if proof.usual_s and proof.busy_s and (share := proof.busy_s / proof.usual_s) < 1:
        busy, whole = duration(proof.busy_s * 1e3), duration(proof.usual_s * 1e3)
        yield (
            f"Unchanged, it spent {busy} of {whole} "
            f"({percent(share)}) loading and calling its models, so faster models alone "
            f"could make it at most {number(1 / (1 - share))}× as fast."
        )


def answer_sentences(proof: Proof) -> Iterator[str]:
    if not proof.edits or proof.replayed_only:
        return
    seen, said = proof.difference, ["--check passes with the winners."] * bool(proof.check)
    if seen and seen.lines:
        text = (
            f"Of the {counted(seen.lines, 'line')} that it prints, {seen.changed or 'none'} changed"
        )
        text += (
            f", and their fractions moved by {drop_text(seen.moved)} on average."
            if seen.moved
            else "."
        )
        if seen.ignored:
            text += f" That leaves out times and other values that vary ({seen.ignored:,})."
        if proof.max_drop and seen.lines * proof.max_drop < RULE_OF_THREE:
            needed = math.ceil(RULE_OF_THREE / proof.max_drop)
            text += f" To tell {drop_text(proof.max_drop)} on other inputs takes {needed:,} lines."
        said.append(text)
    elif not proof.check:
        yield (
            "The program prints nothing that can be compared, which proves nothing about its "
            "answers. Only each model's own outputs were checked. Test them with --check."
        )
        return
    yield " ".join(said)
    yield from _spoiled_sentences(proof)


def _spoiled_sentences(proof: Proof) -> Iterator[str]:
    tried = {x.model: proof.witnesses[x.model] for x in proof.edits if x.model in proof.witnesses}
    if blind := [name for name, each in tried.items() if not each]:
        what = "--check" if proof.check else "What it prints"
        yield (
            f"{what} proves nothing about {some(blind)}: it also passes with spoiled outputs. Only "
            "the model's own outputs were checked."
        )
    if proof.check and (blind := [name for name, each in tried.items() if each == ["output"]]):
        yield (
            f"--check proves nothing about {some(blind)}: it also passes with spoiled outputs. "
            "What the program prints does change."
        )
    if failed := [name for name, each in tried.items() if each == ["failure"]]:
        yield (
            f"With the outputs of {some(failed)} spoiled, the program failed. So it reads them, "
            "but it is not known whether the comparison would show smaller faults."
        )
    if noticed := [
        name for name, each in tried.items() if ("check" if proof.check else "output") in each
    ]:
        yield f"That test can fail: it did when the outputs of {some(noticed)} were spoiled."
