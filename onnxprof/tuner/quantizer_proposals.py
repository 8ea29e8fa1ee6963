"""Proposes lower precisions: for all layers first, and then with those that err left in float."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from onnxprof.bench.metrics.loss_bound import least_samples
from onnxprof.passes.base import Quantizer
from onnxprof.passes.registry import BEFORE_QUANTIZING
from onnxprof.results.tune import Candidate, Outcome, Trial, TuneRequest, in_slot, with_changes
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.fixes import FIXES, Fix, precision_of
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.proposers import Proposers
from onnxprof.tuner.trial_log import Proposal, TrialLog

# An accuracy loss grows with a power of the error between 1 and 2.
DROP_POWER = 1.5
_REFUSED = (Outcome.OVER_LIMIT, Outcome.NOT_PROVEN)


def precisions(proposers: Proposers, log: TrialLog) -> Iterator[Proposal]:
    # A provider that leads in float can trail one that has better integer kernels.
    for base in log.leaders:
        for fix in FIXES.values():
            if precision_of(fix) and _is_asked_for(fix, proposers):
                yield from _of_fix(fix, base, proposers, log)


def _is_asked_for(fix: Fix, proposers: Proposers) -> bool:
    settings = proposers.settings
    recipe = settings.int8_recipe.removesuffix("-full")
    if precision_of(fix) == "int8" and recipe != "auto" and fix.key != f"int8_{recipe}":
        return False
    return precision_of(fix) in (settings.precision or [precision_of(fix)])


def _gain(fix: Fix, layers: list[str], builder: CandidateBuilder) -> float:
    graph, names = builder.baseline.source.graph, set(layers)
    by_suitability = defaultdict(list)
    for node in (node for node in graph.nodes if node.name in names):
        by_suitability[fix.suits(graph, node) if isinstance(fix, Quantizer) else 1].append(
            node.name
        )
    share = sum(suits * builder.profile.share(group) for suits, group in by_suitability.items())
    return fix.gain * max(share, POLICY.least_gain)


def _proof_is_unlikely(proposers: Proposers, log: TrialLog) -> bool:
    """Whether a precision has been tried, and showed that the samples will hardly prove another."""
    limit = proposers.request.max_drop
    tried = [t for t in log.trials if t.score and t.change.slot == "precision"]
    if limit is None or not tried or proposers.settings.has_own_metric:
        return False
    given = proposers.builder.baseline.measurement.given_samples or 0
    is_unproven = any(t.status is Outcome.NOT_PROVEN and t.drop_bound is not None for t in tried)
    return is_unproven or given < least_samples(limit, POLICY.first_risk)


def _of_fix(fix: Fix, base: Candidate, proposers: Proposers, log: TrialLog) -> Iterator[Proposal]:
    current = in_slot(base, "precision")
    if not (whole := proposers.of_fix(fix, base, BEFORE_QUANTIZING, log)):
        return
    gain = _gain(fix, whole.layers, proposers.builder)
    gain *= POLICY.repeat_discount if in_slot(log.best, "precision") else 1
    gain *= POLICY.last_discount if _proof_is_unlikely(proposers, log) else 1
    over = {t.change: t for t in log.trials if t.status in _REFUSED}
    misses = [trial for change, trial in over.items() if change.fix == fix.key]
    refusal = whole.refusal
    if not refusal and fix.key not in proposers.request.fixes:
        keys = fix.finer if isinstance(fix, Quantizer) else ()
        if finer := [change.name for change in over if change.name in keys]:
            refusal = f"{finer[0]}, which is more accurate, was already refused"
        elif proposers.builder.profile.share(whole.layers) < POLICY.least_gain:
            refusal = f"its layers take under {POLICY.least_gain:.0%} of a call"

    def mixture(error_share: float, gain: float) -> Proposal:
        change = structs.replace(whole.change, name=f"{fix.key}_mixed", error_share=error_share)
        return Proposal(change, with_changes(whole.candidate, change), gain, refusal=refusal)

    is_kept = current and current.fix == fix.key
    # The same file errs as much on another provider.
    if not misses and not is_kept:
        missed = {change.fix for change in over if change.slot == "precision"}
        yield replace(whole, gain=gain * POLICY.miss_discount ** len(missed), refusal=refusal)
    if not (isinstance(fix, Quantizer) and fix.quantize_layer):
        return
    if 0 < len(misses) <= POLICY.most_mixtures and not is_kept:
        if error_share := _next_share(misses[-1], proposers.request):
            yield mixture(error_share, gain * error_share**0.25)
    elif not misses and any(t.ratio for t in log.of(whole.change, whole.candidate)):
        # It is within the limits, but some convolutions may be faster in float.
        graph = proposers.builder.baseline.source.graph
        if any(node.op == "Conv" and node.name in whole.layers for node in graph.nodes):
            yield mixture(1, gain * (1 if is_kept else POLICY.repeat_discount))


def _next_share(miss: Trial, request: TuneRequest) -> float:
    """The share of the whole's error to aim at after a miss. 0 if no mixture would help."""
    factors = []
    if request.max_error is not None and (miss.output_error or 0) > request.max_error:
        # The layers' own errors only rank them. Each mixture's error corrects their scale.
        factors.append(POLICY.mixture_margin * request.max_error / (miss.output_error or 1))
    drop = miss.score.likely_drop if miss.score else 0
    if miss.drop_bound is not None and not miss.refuted:
        # It had too few samples to be proven, and so would any mixture.
        return 0
    if miss.refuted:
        factors.append(POLICY.mixture_steps[1])
        drop = max(drop, miss.drop_bound or 0)
    if request.max_drop is not None and drop > request.max_drop:
        factor = (POLICY.mixture_margin * request.max_drop / drop) ** (1 / DROP_POWER)
        # A count from few samples is mostly chance, so a prediction is the better guide.
        if miss.score and miss.score.predicted:
            factor = POLICY.mixture_margin * request.max_drop / miss.score.predicted
        factors.append(min(max(factor, POLICY.mixture_steps[0]), POLICY.mixture_steps[1]))
    return miss.change.error_share * min(factors, default=0)


def timings(log: TrialLog) -> Iterator[Proposal]:
    """For the candidates that only their quality ruled out, so that the user sees the choice."""
    for trial in log.trials:
        is_open = trial.status in _REFUSED and not (trial.faulty or trial.ratio)
        if is_open and trial.score and trial.score.drop < POLICY.most_timed_loss:
            change = structs.replace(trial.change, excluded=())
            yield Proposal(
                change, trial.candidate, POLICY.least_gain, trial.layers, only_timed=trial
            )
