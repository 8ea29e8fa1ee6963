"""Proposes lower precisions: for all layers first, and then with those that err left in float."""

from collections.abc import Iterator
from dataclasses import replace

from msgspec import structs

from onnxprof.bench.metrics.loss_bound import least_samples
from onnxprof.graph.op_types import is_heavy
from onnxprof.passes.base import Rule
from onnxprof.passes.quantization.weights import weight_shape
from onnxprof.passes.registry import RULES
from onnxprof.results.tune import Candidate, Outcome, Search, Trial
from onnxprof.tune.acceptance import FIRST_RISK
from onnxprof.tune.candidate import Proposal, TrialLog, in_slot, with_changes
from onnxprof.tune.proposers import FIRST_FIXES, Proposers

# These turn a model into the plain float form from which a precision is lowered.
PREPARING = (
    *FIRST_FIXES,
    *"already_optimised fused_convolutions fp16_in_fp32 weights_dequantised".split(),
    *"conv_integer einsum scalar_arithmetic".split(),
)
# The share of its layers' time that each is guessed to save. That of any other is the last.
GAINS = {"int8_static": 0.6, "int8_smoothed": 0.6, "int8_per_token": 0.5, "weights_8bit_fine": 0.5}
GAINS |= {"int8_static_fine": 0.45, "int8_dynamic": 0.55}
USUAL_GAIN = 0.3
# As products, convolutions over a plane are guessed to save this share of that, since their layout
# must change. Nor does the runtime's quantiser promise more, unless it has layers of its own.
PLANAR, SAME_LAYERS = 0.4, 0.2
# On matrix products, static int8 is guessed to save this share as much. It seldom holds there.
STATIC_PRODUCTS = 0.3
# Once one precision is kept, another is guessed to gain this share as much.
SECOND = 0.3
# Each precision that was over the limit makes it this much less likely that another is within it.
AFTER_A_MISS = 0.5
# Where no proof is in sight, a further precision counts for this share, so exact fixes go first.
UNLIKELY = 0.02
# A precision is not tried if a finer one was already over the error limit.
FINER = {
    "weights_8bit": ("weights_8bit_fine",),
    "weights_4bit": ("weights_8bit", "weights_8bit_fine"),
}
# A lower precision is not worth its error for layers that take less of a call than this.
LEAST_SHARE = 0.03
# A mixture aims this far under the limit, which must also hold on samples that were never seen.
MARGIN, MOST_MIXTURES = 0.88, 3
# A drop grows with a power of the error between 1 and 2. A next mixture keeps at least the first
# share of the last one's error, and at most the second.
DROP_POWER, STEPS = 1.5, (0.25, 0.8)
# A candidate that is over a limit is timed if it loses less than this. That counts as this gain.
MOST_TIMED_DROP, TIMING_GAIN = 0.25, 0.04
_REFUSED = (Outcome.OVER_LIMIT, Outcome.NOT_PROVEN)


def precisions(proposers: Proposers, history: TrialLog) -> Iterator[Proposal]:
    # A provider that leads in float can trail one that has better integer kernels.
    for base in history.leaders:
        for rule in RULES.values():
            if rule.lowers_to and _is_asked_for(rule, proposers):
                yield from _of_rule(rule, base, proposers, history)


def _is_asked_for(rule: Rule, proposers: Proposers) -> bool:
    settings = proposers.settings
    recipe = settings.int8_recipe.removesuffix("-full")
    if rule.lowers_to == "int8" and recipe != "auto" and rule.key != f"int8_{recipe}":
        return False
    return rule.lowers_to in (settings.precision or [rule.lowers_to])


def _gain(rule: Rule, layers: list[str], proposers: Proposers) -> float:
    diagnosis, graph = proposers.builder.diagnosis, proposers.builder.baseline.source.graph
    names = set(layers)
    nodes = [node for node in graph.nodes if node.name in names and is_heavy(node.op)]
    share = max(diagnosis.affected_share(rule, layers), STATIC_PRODUCTS * diagnosis.share(layers))
    if not rule.chains:
        planar = [n.name for n in nodes if n.op == "Conv" and len(weight_shape(graph, n)) > 3]
        share -= (1 - PLANAR) * diagnosis.share(planar) if planar and rule.lower_one else 0
    if rule.key == "int8_dynamic" and all(node.op in ("MatMul", "Gemm") for node in nodes):
        share *= SAME_LAYERS
    return GAINS.get(rule.key, USUAL_GAIN) * max(share, LEAST_SHARE)


def _proof_is_unlikely(proposers: Proposers, history: TrialLog) -> bool:
    """Whether a precision has been tried, and showed that the samples will hardly prove another."""
    limit = proposers.search.max_drop
    tried = [t for t in history.trials if t.score and t.change and t.change.slot == "precision"]
    if limit is None or not tried or proposers.settings.has_own_metric:
        return False
    given = proposers.builder.baseline.measurement.given_samples or 0
    is_unproven = any(t.status is Outcome.NOT_PROVEN and t.drop_bound is not None for t in tried)
    return is_unproven or given < least_samples(limit, FIRST_RISK)


def _of_rule(
    rule: Rule, base: Candidate, proposers: Proposers, history: TrialLog
) -> Iterator[Proposal]:
    current = in_slot(base, "precision")
    if not (whole := proposers.of_rule(rule, base, PREPARING, history)):
        return
    gain = _gain(rule, whole.layers, proposers)
    gain *= SECOND if in_slot(history.best, "precision") else 1
    gain *= UNLIKELY if _proof_is_unlikely(proposers, history) else 1
    over = {t.change: t for t in history.trials if t.change and t.status in _REFUSED}
    misses = [trial for change, trial in over.items() if change.rule == rule.key]
    refusal = whole.refusal
    if not refusal and rule.key not in proposers.search.fixes:
        if finer := [change.name for change in over if change.name in FINER.get(rule.key, ())]:
            refusal = f"{finer[0]}, which is more accurate, was already refused"
        elif proposers.builder.diagnosis.share(whole.layers) < LEAST_SHARE:
            refusal = f"its layers take under {LEAST_SHARE:.0%} of a call"

    def mixture(error_share: float, gain: float) -> Proposal:
        change = structs.replace(whole.change, name=f"{rule.key}_mixed", error_share=error_share)
        return Proposal(change, with_changes(whole.candidate, change), gain, refusal=refusal)

    is_kept = current and current.rule == rule.key
    # The same file errs as much on another provider.
    if not misses and not is_kept:
        missed = {change.rule for change in over if change.slot == "precision"}
        yield replace(whole, gain=gain * AFTER_A_MISS ** len(missed), refusal=refusal)
    if not rule.lower_one:
        return
    if 0 < len(misses) <= MOST_MIXTURES and not is_kept:
        if error_share := _next_share(misses[-1], proposers.search):
            yield mixture(error_share, gain * error_share**0.25)
    elif not misses and any(t.ratio for t in history.of(whole.change, whole.candidate)):
        # It is within the limits, but some convolutions may be faster in float.
        graph = proposers.builder.baseline.source.graph
        if any(node.op == "Conv" and node.name in whole.layers for node in graph.nodes):
            yield mixture(1, gain * (1 if is_kept else SECOND))


def _next_share(miss: Trial, search: Search) -> float:
    """The share of the whole's error to aim at after a miss. 0 if no mixture would help."""
    assert miss.change
    factors = []
    if search.max_error is not None and (miss.output_error or 0) > search.max_error:
        # The layers' own errors only rank them. Each mixture's error corrects their scale.
        factors.append(MARGIN * search.max_error / (miss.output_error or 1))
    drop = miss.score.likely_drop if miss.score else 0
    if miss.drop_bound is not None and not miss.refuted:
        # It had too few samples to be proven, and so would any mixture.
        return 0
    if miss.refuted:
        factors.append(STEPS[1])
        drop = max(drop, miss.drop_bound or 0)
    if search.max_drop is not None and drop > search.max_drop:
        factor = (MARGIN * search.max_drop / drop) ** (1 / DROP_POWER)
        # A count from few samples is mostly chance, so a prediction is the better guide.
        if miss.score and miss.score.predicted:
            factor = MARGIN * search.max_drop / miss.score.predicted
        factors.append(min(max(factor, STEPS[0]), STEPS[1]))
    return miss.change.error_share * min(factors, default=0)


def timings(history: TrialLog) -> Iterator[Proposal]:
    """For the candidates that only their quality ruled out, so that the user sees the choice."""
    for trial in history.trials:
        is_open = trial.status in _REFUSED and not (trial.faulty or trial.ratio)
        if is_open and trial.change and trial.score and trial.score.drop < MOST_TIMED_DROP:
            change = structs.replace(trial.change, excluded=())
            yield Proposal(change, trial.candidate, TIMING_GAIN, trial.layers, only_timed=trial)
