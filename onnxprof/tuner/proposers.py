"""Proposes what the tuner tries next: settings, providers, batch sizes, passes and quantizers.

Each proposal has a rough estimate of the fraction of inference time that it saves. The estimate
only sets the order in which proposals are tried.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from msgspec import structs

from onnxprof.bench.metrics.loss_bound import least_samples
from onnxprof.errors import InputError
from onnxprof.graph.op_types import family
from onnxprof.passes.base import Effect, Pass, Quantizer
from onnxprof.passes.registry import BEFORE_ALL, BEFORE_QUANTIZING
from onnxprof.profiler.diagnostics.padding import MIN_PADDING
from onnxprof.results.tune import Candidate, Change, Outcome, in_slot, with_changes, without
from onnxprof.runtime.devices.providers import Provider, is_cpu, provider_named
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import counted
from onnxprof.tuner.acceptance import REFUSED
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.fixes import (
    DEFAULTS,
    FIXES,
    Fix,
    MatcherError,
    is_users,
    precision_of,
    proposable,
)
from onnxprof.tuner.mixed_precision import next_error_share
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.trial_log import Proposal, Proposer

UNSAFE = "it changes what the model returns"


def setting(slot: str, value: int | str, is_large: bool = False) -> Change:
    return Change(f"{slot}={value}", slot, value=value, is_large=is_large)


def thread_counts(cores: int) -> list[int]:
    return [cores, *(2**n for n in range(10) if 2**n < cores)]


def fix_change(fix: Fix) -> Change:
    slot = "precision" if precision_of(fix) else fix.key
    is_large = isinstance(fix, Pass) or slot == "precision"
    return Change(fix.key, slot, fix.key, is_large=is_large)


def provider_changes(name: str) -> list[Change]:
    """Return the change to a provider, and one that also forces fp32 if it has that option."""
    plain = setting("provider", name, is_large=True)
    options = tuple(provider_named(name).exact_options.items())
    exact = structs.replace(plain, name=f"{plain.name} in fp32", provider_options=options)
    return [plain, exact] if options else [plain]


def on_provider(candidate: Candidate, change: Change) -> Candidate:
    """Move a candidate to another provider, without the fixes that were made for the CPU."""
    base = tuple(other for other in candidate if other.slot in ("batch", *BEFORE_ALL))
    return with_changes(base, change)


def stays_on_cpu(builder: CandidateBuilder, device: Provider) -> bool:
    """Return whether a program asks for the CPU, so that best.py may not move it to this device."""
    is_on_cpu = "provider" in builder.request.inherited and is_cpu(builder.baseline.case.provider)
    return is_on_cpu and not device.on_cpu({})


class Proposers:
    """Proposes changes for the tuner to try: those in --fix, or by default all that apply."""

    def __init__(self, builder: CandidateBuilder) -> None:
        self._builder, self._log, self._request = builder, builder.log, builder.request
        self._settings, self._host = builder.recording.settings, builder.planner.host
        self._graph = builder.baseline.source.graph
        self._families = {family(node.op) for node in self._graph.nodes}

    def all(self) -> list[Proposer]:
        """Return a proposing function for each kind of change, in the order that breaks ties."""
        settings: list[Proposer] = [self._threads_and_level, self._providers, self._tweaks]
        return [*settings, self._batches, self._fixes, self._precisions, self._timings]

    def _asked(self, name: str) -> Sequence[Any]:
        """Return the values that the user gave for a setting, not those read from their program."""
        return () if name in self._request.inherited else getattr(self._settings, name)

    def _unless_known(self, change: Change, gain: float) -> Iterator[Proposal]:
        """Propose adding `change` to the best configuration so far.

        Nothing is proposed if the resulting configuration is, or once was, the best.
        """
        candidate = with_changes(self._log.best, change)
        if self._builder.case(candidate) not in map(self._builder.case, self._log.bests):
            yield Proposal(change, candidate, gain)

    def _threads_and_level(self) -> Iterator[Proposal]:
        builder, cores = self._builder, self._host.machine.cores
        start, provider = builder.baseline.case, builder.case(self._log.best).provider
        # Threads and the CPU's layouts mean little on a GPU.
        free = not (self._request.fixes or provider_named(provider).asynchronous)
        is_short = builder.costs.call_s < POLICY.short_call_s * cores
        threads_gain = POLICY.small_gain if is_short else POLICY.least_gain / 2
        # The last level only changes the layout of convolutions.
        convolutions = [node.name for node in self._graph.nodes if family(node.op) == "Conv"]
        matters = convolutions and builder.profile.share(convolutions) >= POLICY.least_gain
        levels = ["all", "extended"] if matters else ["all"]
        usual: dict[str, tuple[Sequence[int | str], float]] = {
            "threads": (thread_counts(cores), threads_gain),
            "opt": (levels, POLICY.least_gain),
        }
        # If a program limits its threads or its optimization level, undoing that may gain much.
        held_back = {
            ("threads", cores): (start.threads or cores) < cores,
            ("opt", "all"): start.opt != "all",
        }
        for slot, (values, gain) in usual.items():
            asked = self._asked(slot)
            for value in asked or (values if free else ()):
                large = not asked and held_back.get((slot, value), False)
                guess = 1 if asked or large else gain
                yield from self._unless_known(setting(slot, value, large), guess)

    def _providers(self) -> Iterator[Proposal]:
        request, host, best = self._request, self._host, self._log.best
        asked = self._asked("provider")
        known = (self._builder.case(best).provider, self._builder.baseline.case.provider)
        may_round = request.allows_loss and not (request.only_layers or request.skip_layers)
        # On a processor without 16-bit arithmetic, a provider computes in fp32 anyway.
        features = host.machine.instruction_sets
        has_16_bits = any(name.endswith(("bf16", "fp16", "asimdhp")) for name in features)
        names = host.working if asked else () if request.fixes else host.all_working
        for provider in (provider_named(name) for name in names if name not in known):
            if stays_on_cpu(self._builder, provider):
                continue
            gain = 1 if asked or provider.asynchronous else POLICY.large_gain
            plain, *exact = provider_changes(provider.name)
            if provider.nvidia:
                # TF32 is seldom too coarse, so it is only turned off once it has been.
                trials = self._log.trials_of(plain, best)
                needs_exact = any(trial.status in REFUSED for trial in trials)
                changes = [plain]
            else:
                changes = [plain] if asked or may_round or not exact else []
                needs_exact = bool(has_16_bits or asked or not changes)
            user_set_them = provider.exact_options.keys() & self._settings.provider_option
            if needs_exact and not user_set_them:
                changes += exact
            for place, change in enumerate(changes, 1):
                yield Proposal(change, on_provider(best, change), gain / place)

    def _tweaks(self) -> Iterator[Proposal]:
        """Propose the provider options that may speed up the best candidate's provider."""
        case = self._builder.case(best := self._log.best)
        for tweak in provider_named(case.provider).tweaks if not self._request.fixes else ():
            option = (tweak.key, tweak.value)
            change = Change(f"{tweak.key}={tweak.value}", tweak.key, provider_options=(option,))
            is_set = tweak.key in self._settings.provider_option or option in case.tweaks
            if tweak.needs in {"", *self._families} and not is_set:
                yield Proposal(change, with_changes(best, change), POLICY.small_gain)

    def _batches(self) -> Iterator[Proposal]:
        batch = self._builder.case(self._log.best).batch
        if self._request.goal != "throughput" or batch is None:
            return
        gains = dict.fromkeys(self._builder.planner.inputs.batches(), POLICY.large_gain)
        # Sequences that are generated together must start together, so that is only done if asked.
        if not (gains or self._request.fixes or self._settings.generate):
            gains = {batch // 4: POLICY.least_gain, batch // 2: POLICY.least_gain}
            larger = {batch * 2: POLICY.large_gain / 4, batch * 4: POLICY.large_gain}
            gains |= {size: gain for size, gain in larger.items() if size <= POLICY.largest_batch}
        for size, gain in gains.items():
            if size:
                yield from self._unless_known(setting("batch", size, True), gain)

    def _fixes(self) -> Iterator[Proposal]:
        """Propose each fix, except precision changes, on the fastest provider it applies to."""
        for fix in proposable(self._request, self._log.trials):
            if not precision_of(fix) and not in_slot(self._log.best, fix.key):
                first = BEFORE_ALL if isinstance(fix, Pass) and fix.key not in BEFORE_ALL else ()
                bases = (base for base in self._log.leaders if not in_slot(base, fix.key))
                proposals = (self._of_fix(fix, base, first) for base in bases)
                yield from itertools.islice(filter(None, proposals), 1)

    def _is_open(self, fix: Fix) -> bool:
        """Return whether `fix` may be tried, given the session options that are already set.

        A pass always may. A session setting must change a value, and not one that the user gave
        onnxprof.
        """
        if isinstance(fix, Pass):
            return True
        given, inherited = self._settings.session_option, self._request.inherited
        if shared := fix.options.keys() & given.keys():
            return all(key in inherited and given[key] != fix.options[key] for key in shared)
        return fix.key not in DEFAULTS

    def _of_fix(self, fix: Fix, base: Candidate, first: tuple[str, ...]) -> Proposal | None:
        """Return a proposal to add `fix` to the candidate `base`, or None if it does not apply.

        `first` names passes to apply before `fix`.
        """
        builder, request, change = self._builder, self._request, fix_change(fix)
        named = fix.key in request.fixes
        if (request.fixes and not named) or not self._is_open(fix):
            return None
        allowed = fix.effect is not Effect.LOSSY or request.allows_loss
        base = without(base, change.slot)
        precision = builder.precision(base, builder.baseline.source)
        if isinstance(fix, Pass) and fix.needs_precision not in ("", precision):
            refusal = f"it only gains in {fix.needs_precision}"
            return Proposal(change, base, 0, refusal=refusal) if named else None
        try:
            base = self._prepared(base, first if allowed else ())
            match = builder.match(base, fix)
        except MatcherError as error:
            return Proposal(change, base, 0, refusal=str(error))
        except (WorkerError, InputError) as error:
            return Proposal(change, base, 0, refusal=f"a fix that it needs failed: {error}")
        if not match:
            return Proposal(change, base, 0, refusal="it applies to no layer") if named else None
        reasons = {node.name: builder.scope.why_left_alone(node) for node in match.nodes}
        layers = [name for name, reason in reasons.items() if not reason]
        refusal = "" if allowed else "needs --max-error or --max-drop"
        if len(layers) < len(reasons) and (fix.all_or_none or not layers):
            which = counted(len(reasons) - len(layers), "layer")
            refusal = f"{max(reasons.values())} {which} that it would change"
        share = builder.profile.share(layers) if match.nodes or isinstance(fix, Pass) else 1
        if isinstance(fix, Pass) and share < fix.least_share and not named:
            return None
        gain = max(builder.profile.measured_gain(fix) or share * fix.gain, POLICY.least_gain)
        if is_users(change):
            gain = 1
        elif not (fix.gain or named or self._overheads_matter()):
            return None
        consent = unsafe = ""
        if fix.effect is Effect.EXACT_UNPADDED:
            # A pass that matches no layers saves the work on the padding itself.
            if not match.nodes and (gain := builder.padded_share) < MIN_PADDING and not named:
                return None
            consent = "" if request.ignores_padding else match.detail
        elif fix.effect is Effect.OTHER_OUTPUTS:
            gain, unsafe = POLICY.least_gain, UNSAFE
        return Proposal(change, with_changes(base, change), gain, layers, refusal, unsafe, consent)

    def _overheads_matter(self) -> bool:
        """Return whether it can pay to change how memory is allocated, or how threads wait."""
        is_short = self._builder.costs.call_s < POLICY.long_call_s
        return is_short or self._request.has_resource_limits or self._builder.shapes_vary

    def _prepared(self, base: Candidate, keys: tuple[str, ...]) -> Candidate:
        """Return `base` plus each pass in `keys` that applies to it and has not failed before."""
        for fix in (FIXES[key] for key in keys):
            trials = self._log.trials_of(change := fix_change(fix), base)
            has_failed = any(t.status in (Outcome.OVER_LIMIT, Outcome.FAILED) for t in trials)
            with contextlib.suppress(MatcherError):
                if not has_failed and (match := self._builder.match(base, fix)):
                    left_alone = any(map(self._builder.scope.why_left_alone, match.nodes))
                    if not (fix.all_or_none and left_alone):
                        base = with_changes(base, change)
        return base

    def _precisions(self) -> Iterator[Proposal]:
        # A provider that leads in float can trail one that has better integer kernels.
        for base, fix in itertools.product(self._log.leaders, FIXES.values()):
            if self._is_asked_for(fix) and (whole := self._of_fix(fix, base, BEFORE_QUANTIZING)):
                yield from self._whole_or_mixed(fix, whole, in_slot(base, "precision"))

    def _is_asked_for(self, fix: Fix) -> bool:
        """Return whether a fix converts to a precision that --precision and --int8-recipe allow."""
        precision, recipe = precision_of(fix), self._settings.int8_recipe.removesuffix("-full")
        if precision == "int8" and recipe != "auto" and fix.key != f"{precision}_{recipe}":
            return False
        return bool(precision) and precision in (self._settings.precision or [precision])

    def _quantizing_gain(self, fix: Fix, layers: list[str]) -> float:
        names, by_suitability = set(layers), defaultdict(list)
        for node in (node for node in self._graph.nodes if node.name in names):
            suits = fix.suits(self._graph, node) if isinstance(fix, Quantizer) else 1
            by_suitability[suits].append(node.name)
        profile = self._builder.profile
        share = sum(suits * profile.share(group) for suits, group in by_suitability.items())
        gain = fix.gain * max(share, POLICY.least_gain)
        gain *= POLICY.repeat_discount if in_slot(self._log.best, "precision") else 1
        return gain * (POLICY.last_discount if self._lacks_samples() else 1)

    def _lacks_samples(self) -> bool:
        """Return whether the user gave too few samples to validate a quantized model.

        It is False until a quantized model has been tried.
        """
        limit = self._request.max_drop
        tried = [t for t in self._log.trials if t.score and t.change.slot == "precision"]
        if limit is None or not tried or self._settings.has_own_metric:
            return False
        given = self._builder.baseline.measurement.given_samples or 0
        unproven = any(t.status is Outcome.NOT_PROVEN and t.drop_bound is not None for t in tried)
        return unproven or given < least_samples(limit, POLICY.first_risk)

    def _whole_or_mixed(self, fix: Fix, whole: Proposal, kept: Change | None) -> Iterator[Proposal]:
        """Propose quantizing all layers with `fix` or, after that was tried, only some of them."""
        gain, refusal = self._quantizing_gain(fix, whole.layers), whole.refusal
        refused = {trial.change: trial for trial in self._log.trials if trial.status in REFUSED}
        misses = [trial for change, trial in refused.items() if change.fix == fix.key]
        if not refusal and fix.key not in self._request.fixes:
            keys = fix.finer if isinstance(fix, Quantizer) else ()
            if finer := [change.name for change in refused if change.name in keys]:
                refusal = f"{finer[0]}, which is more accurate, was already rejected"
            elif self._builder.profile.share(whole.layers) < POLICY.least_gain:
                refusal = f"its layers take under {POLICY.least_gain:.0%} of a call"

        def mixed(error_share: float, gain: float) -> Proposal:
            change = structs.replace(whole.change, name=f"{fix.key}_mixed", error_share=error_share)
            return Proposal(change, with_changes(whole.candidate, change), gain, refusal=refusal)

        is_kept = kept and kept.fix == fix.key
        # A quantized model that was too inaccurate would be so on any other provider too.
        if not misses and not is_kept:
            missed = {change.fix for change in refused if change.slot == "precision"}
            yield replace(whole, gain=gain * POLICY.miss_discount ** len(missed), refusal=refusal)
        is_fp16 = precision_of(fix) == "fp16"
        is_compiled = provider_named(self._builder.case(whole.candidate).provider).compiles
        if not (isinstance(fix, Quantizer) and fix.quantize_layer) or (is_fp16 and is_compiled):
            return
        if 0 < len(misses) <= POLICY.most_mixed_attempts and not is_kept:
            if error_share := next_error_share(misses[-1], self._request):
                yield mixed(error_share, gain * error_share**0.25)
        elif not misses and not is_fp16:
            # It is within the limits, but some convolutions may be faster in float.
            was_timed = any(t.ratio for t in self._log.trials_of(whole.change, whole.candidate))
            convolutions = {node.name for node in self._graph.nodes if node.op == "Conv"}
            if was_timed and convolutions.intersection(whole.layers):
                yield mixed(1, gain * (1 if is_kept else POLICY.repeat_discount))

    def _timings(self) -> Iterator[Proposal]:
        """Propose benchmarking candidates refused for accuracy loss, to plot the Pareto front."""
        gain = POLICY.least_gain
        for trial in self._log.trials:
            is_open = trial.status in REFUSED and not (trial.faulty or trial.ratio)
            if is_open and trial.score and trial.score.drop < POLICY.most_timed_loss:
                change = trial.change.as_proposed
                yield Proposal(change, trial.candidate, gain, trial.layers, only_timed=trial)
