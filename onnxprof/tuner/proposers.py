"""Proposes changes to the best so far: settings, providers, batch sizes and the rules' fixes.

Each proposal carries a guess at the share of a call that it saves. The guesses only order the
trials.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnxprof.errors import InputError
from onnxprof.graph.op_types import family
from onnxprof.passes.base import Effect, Pass
from onnxprof.passes.catalogue.cut_padding import LEAST_PADDING
from onnxprof.passes.registry import BEFORE_ALL
from onnxprof.results.settings import Settings
from onnxprof.results.tune import (
    Candidate,
    Change,
    Outcome,
    TuneRequest,
    in_slot,
    with_changes,
    without,
)
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import counted
from onnxprof.tuner.candidate_builder import CandidateBuilder
from onnxprof.tuner.fixes import FIXES, Fix, SessionSetting, precision_of
from onnxprof.tuner.policy import POLICY
from onnxprof.tuner.trial_log import Proposal, TrialLog

# Fewer threads seldom help a call that takes longer than this for each core.
SHORT_CALL_S = 0.005
UNSAFE = "it changes what the model returns"


def setting(slot: str, value: int | str, alters_picture: bool = False) -> Change:
    return Change(f"{slot}={value}", slot, value=value, alters_picture=alters_picture)


def thread_counts(cores: int) -> list[int]:
    return [cores, *(2**n for n in range(10) if 2**n < cores)]


def fix_change(fix: Fix) -> Change:
    slot = "precision" if precision_of(fix) else fix.key
    return Change(
        fix.key, slot, fix.key, alters_picture=isinstance(fix, Pass) or slot == "precision"
    )


def _is_all_or_none(fix: Fix) -> bool:
    return isinstance(fix, SessionSetting) or fix.all_or_none


def _on_top(best: Candidate, change: Change, gain: float) -> Proposal:
    return Proposal(change, with_changes(best, change), gain)


@dataclass(frozen=True)
class Proposers:
    """What the user asked for is always proposed. With `--fix`, no other setting is."""

    builder: CandidateBuilder
    request: TuneRequest
    settings: Settings

    def _asked(self, name: str) -> Sequence[Any]:
        """The values that the user gave for a setting. A program's own are only a start."""
        return () if name in self.request.inherited else getattr(self.settings, name)

    def _is_open(self, fix: Fix) -> bool:
        """Whether it would change its session options, and none of those is the user's."""
        if isinstance(fix, Pass):
            return True
        given, inherited = self.settings.session_option, self.request.inherited
        if shared := fix.options.keys() & given.keys():
            return all(key in inherited and given[key] != fix.options[key] for key in shared)
        return not fix.restores

    def _unless_known(self, log: TrialLog, change: Change, gain: float) -> Iterator[Proposal]:
        """Not if that gives the best itself, or a case that has been beaten already."""
        proposal, bests = _on_top(log.best, change, gain), (t.candidate for t in log.kept)
        if self.builder.case(proposal.candidate) not in map(self.builder.case, [(), *bests]):
            yield proposal

    def session_settings(self, log: TrialLog) -> Iterator[Proposal]:
        case, cores = self.builder.case(log.best), self.builder.planner.host.machine.cores
        # Threads and the CPU's layouts mean little on a GPU.
        free = not (self.request.fixes or provider_named(case.provider).asynchronous)
        convolves = any(family(n.op) == "Conv" for n in self.builder.baseline.source.graph.nodes)
        is_short = self.builder.costs.call_s < SHORT_CALL_S * cores
        usual: dict[str, tuple[Sequence[int | str], float]] = {
            "threads": (
                thread_counts(cores),
                POLICY.small_gain if is_short else POLICY.least_gain / 2,
            ),
            # The last level only changes the layout of convolutions.
            "opt": (["all", "extended"] if convolves else ["all"], POLICY.least_gain),
        }
        start = self.builder.baseline.case
        # What a program has held back is likely to be worth much.
        held_back = {
            ("threads", cores): (start.threads or cores) < cores,
            ("opt", "all"): start.opt != "all",
        }
        for slot, (values, gain) in usual.items():
            asked = self._asked(slot)
            for value in asked or (values if free else ()):
                large = not asked and held_back.get((slot, value), False)
                guess = 1 if asked or large else gain
                yield from self._unless_known(log, setting(slot, value, large), guess)

    def providers(self, log: TrialLog) -> Iterator[Proposal]:
        builder, request, asked = self.builder, self.request, self._asked("provider")
        host, current = builder.planner.host, builder.case(log.best).provider
        # Other fixes were made for the CPU's kernels.
        base = tuple(each for each in log.best if each.slot in ("batch", *BEFORE_ALL))
        for name in host.working if asked else () if request.fixes else host.all_working:
            provider = provider_named(name)
            gain = 1 if asked else 1 if provider.asynchronous else POLICY.large_gain
            plain = setting("provider", name, alters_picture=True)
            options = tuple(provider.exact_options.items())
            exact = Change(f"{plain.name} in fp32", "provider", "", name, options, True)
            rounds = request.allows_loss and not (request.only_layers or request.skip_layers)
            changes = [plain] if asked or rounds or not options else []
            # On a processor without 16-bit arithmetic, the two are the same.
            narrow = any(
                x.endswith(("bf16", "fp16", "asimdhp")) for x in host.machine.instruction_sets
            )
            if options and not self.settings.provider_option:
                changes += [exact] if narrow or not changes or asked else []
            if name not in (current, builder.baseline.case.provider):
                yield from (_on_top(base, each, gain / (1 + i)) for i, each in enumerate(changes))

    def provider_options(self, log: TrialLog) -> Iterator[Proposal]:
        builder = self.builder
        provider = provider_named(builder.case(log.best).provider)
        families = {"", *(family(node.op) for node in builder.baseline.source.graph.nodes)}
        for tweak in provider.tweaks if not self.request.fixes else ():
            change = Change(
                f"{tweak.key}={tweak.value}", tweak.key, "", None, ((tweak.key, tweak.value),)
            )
            taken = tweak.key in self.settings.provider_option or change in log.best
            if tweak.needs in families and not taken:
                candidate = with_changes(log.best, change)
                replays = tweak.key == provider.replay_option and builder.shapes_vary
                refusal = "it needs the same shapes in every call" if replays else ""
                yield Proposal(change, candidate, POLICY.small_gain, refusal=refusal)

    def batches(self, log: TrialLog) -> Iterator[Proposal]:
        builder = self.builder
        batch, asked = builder.case(log.best).batch, builder.planner.inputs.batches()
        if self.request.goal != "throughput" or batch is None:
            return
        gains = dict.fromkeys(asked, POLICY.large_gain)
        # Sequences that are generated together must start together, so that is only done if asked.
        if not (asked or self.request.fixes or self.settings.generate):
            gains = {batch // 4: POLICY.least_gain, batch // 2: POLICY.least_gain}
            gains |= {batch * 2: POLICY.large_gain / 4, batch * 4: POLICY.large_gain}
            gains = {
                size: gain
                for size, gain in gains.items()
                if size <= max(POLICY.largest_batch, batch)
            }
        for size, gain in gains.items():
            if size:
                yield from self._unless_known(log, setting("batch", size, True), gain)

    def fixes(self, log: TrialLog) -> Iterator[Proposal]:
        """One that does not apply on the best's provider is tried on the one that it overtook."""
        for fix in FIXES.values():
            if not precision_of(fix) and not in_slot(log.best, fix.key):
                first = BEFORE_ALL if isinstance(fix, Pass) and fix.key not in BEFORE_ALL else ()
                bases = (each for each in log.leaders if not in_slot(each, fix.key))
                proposals = (self.of_fix(fix, base, first, log) for base in bases)
                yield from itertools.islice(filter(None, proposals), 1)

    def of_fix(
        self, fix: Fix, base: Candidate, first: tuple[str, ...], log: TrialLog
    ) -> Proposal | None:
        """None if it does not apply. `first` are the fixes that open the way for it."""
        builder, request, change = self.builder, self.request, fix_change(fix)
        named = fix.key in request.fixes
        if (request.fixes and not named) or not self._is_open(fix):
            return None
        allowed = fix.effect is not Effect.LOSSY or request.allows_loss
        base = without(base, change.slot)
        try:
            base = self._prepared(base, first if allowed else (), log)
            match = builder.match(base, fix)
        except (WorkerError, InputError) as error:
            return Proposal(change, base, 0, refusal=f"a fix that it needs failed: {error}")
        if not match:
            return Proposal(change, base, 0, refusal="it applies to no layer") if named else None
        reasons = {node.name: builder.scope.why_left_alone(node) for node in match.nodes}
        layers = [name for name, reason in reasons.items() if not reason]
        refusal = "" if allowed else "needs --max-error or --max-drop"
        if len(layers) < len(reasons) and (_is_all_or_none(fix) or not layers):
            which = counted(len(reasons) - len(layers), "layer")
            refusal = f"{max(reasons.values())} {which} that it would change"
        share = builder.profile.share(layers) if match.nodes or isinstance(fix, Pass) else 1
        if isinstance(fix, Pass) and share < fix.least_share and not named:
            return None
        gain = max(builder.profile.measured_gain(fix) or share * fix.gain, POLICY.least_gain)
        consent = ""
        if fix.effect is Effect.EXACT_UNPADDED:
            if (gain := builder.padded_share) < LEAST_PADDING and not named:
                return None
            consent = "" if request.ignores_padding else match.detail
        unsafe = UNSAFE if fix.effect is Effect.OTHER_OUTPUTS else ""
        candidate = with_changes(base, change)
        gain = POLICY.least_gain if unsafe else gain
        return Proposal(change, candidate, gain, layers, refusal, unsafe, consent)

    def _prepared(self, base: Candidate, keys: tuple[str, ...], log: TrialLog) -> Candidate:
        for fix in (FIXES[key] for key in keys):
            trials = log.of(change := fix_change(fix), base)
            spoils = any(each.status in (Outcome.OVER_LIMIT, Outcome.FAILED) for each in trials)
            if not spoils and (match := self.builder.match(base, fix)):
                left_alone = any(map(self.builder.scope.why_left_alone, match.nodes))
                base = base if _is_all_or_none(fix) and left_alone else with_changes(base, change)
        return base
