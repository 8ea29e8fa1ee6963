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
from onnxprof.passes.base import Rule, Safety
from onnxprof.passes.catalogue.cut_padding import LEAST_PADDING
from onnxprof.passes.registry import RULES
from onnxprof.results.settings import Settings
from onnxprof.results.tune import Candidate, Change, Outcome, Search
from onnxprof.runtime.devices.providers import provider_named
from onnxprof.runtime.workers.process import WorkerError
from onnxprof.text import counted
from onnxprof.tune.candidate import Proposal, TrialLog, in_slot, with_changes, without
from onnxprof.tune.candidate_builder import CandidateBuilder

ASKED_GAIN, THREADS_GAIN, OPTION_GAIN = 1.0, 0.08, 0.03
PROVIDER_GAIN, DEVICE_GAIN, BATCH_GAIN = 0.3, 0.8, 0.3
# A fix for a cause that was seen saves about this share of the affected time. Any other is a try.
CAUSE_GAIN, TRY_GAIN = 0.6, 0.15
TRY_GAINS = {"scalar_arithmetic": 0.45, "denormals_as_zero": TRY_GAIN}
LARGEST_BATCH = 256
# Fewer threads seldom help a call that takes longer than this for each core.
SHORT_CALL_S = 0.005
# Other fixes can only change weights that are constant.
FIRST_FIXES = ("weights_as_inputs",)
UNSAFE = "it changes what the model returns"


def setting(slot: str, value: int | str, alters_picture: bool = False) -> Change:
    return Change(f"{slot}={value}", slot, value=value, alters_picture=alters_picture)


def thread_counts(cores: int) -> list[int]:
    return [cores, *(2**n for n in range(10) if 2**n < cores)]


def fix_change(rule: Rule) -> Change:
    slot = "precision" if rule.lowers_to else rule.key
    return Change(rule.key, slot, rule.key, alters_picture=bool(rule.fix or rule.lowers_to))


def _on_top(best: Candidate, change: Change, gain: float) -> Proposal:
    return Proposal(change, with_changes(best, change), gain)


@dataclass(frozen=True)
class Proposers:
    """What the user asked for is always proposed. With `--fix`, no other setting is."""

    builder: CandidateBuilder
    search: Search
    settings: Settings

    def _asked(self, name: str) -> Sequence[Any]:
        """The values that the user gave for a setting. A program's own are only a start."""
        return () if name in self.search.inherited else getattr(self.settings, name)

    def _is_open(self, rule: Rule) -> bool:
        """Whether it would change its session options, and none of those is the user's."""
        given, inherited = self.settings.session_option, self.search.inherited
        if shared := rule.options.keys() & given.keys():
            return all(key in inherited and given[key] != rule.options[key] for key in shared)
        return not rule.restores

    def _unless_known(self, history: TrialLog, change: Change, gain: float) -> Iterator[Proposal]:
        """Not if that gives the best itself, or a case that has been beaten already."""
        proposal, bests = _on_top(history.best, change, gain), (t.candidate for t in history.kept)
        if self.builder.case(proposal.candidate) not in map(self.builder.case, [(), *bests]):
            yield proposal

    def session_settings(self, history: TrialLog) -> Iterator[Proposal]:
        case, cores = self.builder.case(history.best), self.builder.planner.host.machine.cores
        # Threads and the CPU's layouts mean little on a GPU.
        free = not (self.search.fixes or provider_named(case.provider).asynchronous)
        convolves = any(family(n.op) == "Conv" for n in self.builder.baseline.source.graph.nodes)
        is_short = self.builder.costs.call_s < SHORT_CALL_S * cores
        usual: dict[str, tuple[Sequence[int | str], float]] = {
            "threads": (thread_counts(cores), THREADS_GAIN if is_short else OPTION_GAIN / 2),
            # The last level only changes the layout of convolutions.
            "opt": (["all", "extended"] if convolves else ["all"], OPTION_GAIN),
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
                guess = ASKED_GAIN if asked or large else gain
                yield from self._unless_known(history, setting(slot, value, large), guess)

    def providers(self, history: TrialLog) -> Iterator[Proposal]:
        builder, search, asked = self.builder, self.search, self._asked("provider")
        host, current = builder.planner.host, builder.case(history.best).provider
        # Other fixes were made for the CPU's kernels.
        base = tuple(each for each in history.best if each.slot in ("batch", *FIRST_FIXES))
        for name in host.working if asked else () if search.fixes else host.all_working:
            provider = provider_named(name)
            gain = ASKED_GAIN if asked else DEVICE_GAIN if provider.asynchronous else PROVIDER_GAIN
            plain = setting("provider", name, alters_picture=True)
            options = tuple(provider.exact_options.items())
            exact = Change(f"{plain.name} in fp32", "provider", "", name, options, True)
            rounds = search.allows_loss and not (search.only_layers or search.skip_layers)
            changes = [plain] if asked or rounds or not options else []
            # On a processor without 16-bit arithmetic, the two are the same.
            narrow = any(
                x.endswith(("bf16", "fp16", "asimdhp")) for x in host.machine.instruction_sets
            )
            if options and not self.settings.provider_option:
                changes += [exact] if narrow or not changes or asked else []
            if name not in (current, builder.baseline.case.provider):
                yield from (_on_top(base, each, gain / (1 + i)) for i, each in enumerate(changes))

    def provider_options(self, history: TrialLog) -> Iterator[Proposal]:
        builder = self.builder
        provider = provider_named(builder.case(history.best).provider)
        families = {"", *(family(node.op) for node in builder.baseline.source.graph.nodes)}
        for tweak in provider.tweaks if not self.search.fixes else ():
            change = Change(
                f"{tweak.key}={tweak.value}", tweak.key, "", None, ((tweak.key, tweak.value),)
            )
            taken = tweak.key in self.settings.provider_option or change in history.best
            if tweak.needs in families and not taken:
                candidate = with_changes(history.best, change)
                replays = tweak.key == provider.replay_option and builder.shapes_vary
                refusal = "it needs the same shapes in every call" if replays else ""
                yield Proposal(change, candidate, THREADS_GAIN, refusal=refusal)

    def batches(self, history: TrialLog) -> Iterator[Proposal]:
        builder = self.builder
        batch, asked = builder.case(history.best).batch, builder.planner.inputs.batches()
        if self.search.goal != "throughput" or batch is None:
            return
        gains = dict.fromkeys(asked, BATCH_GAIN)
        # Sequences that are generated together must start together, so that is only done if asked.
        if not (asked or self.search.fixes or self.settings.generate):
            gains = {batch // 4: OPTION_GAIN, batch // 2: OPTION_GAIN}
            gains |= {batch * 2: BATCH_GAIN / 4, batch * 4: BATCH_GAIN}
            gains = {
                size: gain for size, gain in gains.items() if size <= max(LARGEST_BATCH, batch)
            }
        for size, gain in gains.items():
            if size:
                yield from self._unless_known(history, setting("batch", size, True), gain)

    def fixes(self, history: TrialLog) -> Iterator[Proposal]:
        """One that does not apply on the best's provider is tried on the one that it overtook."""
        for rule in RULES.values():
            if rule.has_fix and not rule.lowers_to and not in_slot(history.best, rule.key):
                first = FIRST_FIXES if rule.fix and rule.key not in FIRST_FIXES else ()
                bases = (each for each in history.leaders if not in_slot(each, rule.key))
                proposals = (self.of_rule(rule, base, first, history) for base in bases)
                yield from itertools.islice(filter(None, proposals), 1)

    def of_rule(
        self, rule: Rule, base: Candidate, first: tuple[str, ...], history: TrialLog
    ) -> Proposal | None:
        """None if it does not apply. `first` are the fixes that open the way for it."""
        builder, search, change = self.builder, self.search, fix_change(rule)
        named = rule.key in search.fixes
        if (search.fixes and not named) or not self._is_open(rule):
            return None
        allowed = rule.safety is not Safety.LOSSY or search.allows_loss
        base = without(base, change.slot)
        try:
            base = self._prepared(base, first if allowed else (), history)
            match = builder.match(base, rule)
        except (WorkerError, InputError) as error:
            return Proposal(change, base, 0, refusal=f"a fix that it needs failed: {error}")
        if not match:
            return Proposal(change, base, 0, refusal="it applies to no layer") if named else None
        reasons = {node.name: builder.scope.why_left_alone(node) for node in match.nodes}
        layers = [name for name, reason in reasons.items() if not reason]
        refusal = "" if allowed else "needs --max-error or --max-drop"
        if len(layers) < len(reasons) and (rule.all_or_none or not layers):
            which = counted(len(reasons) - len(layers), "layer")
            refusal = f"{max(reasons.values())} {which} that it would change"
        share = builder.diagnosis.affected_share(rule, layers)
        if rule.only_if_costly and match.nodes and share < rule.least_share and not named:
            return None
        gain = share * TRY_GAINS.get(rule.key, CAUSE_GAIN if rule.cause else TRY_GAIN)
        gain = max(builder.diagnosis.measured_gain(rule) or gain, OPTION_GAIN)
        gain = CAUSE_GAIN / 2 if rule.shares_cache else THREADS_GAIN if rule.restores else gain
        consent = ""
        if rule.cuts_padding:
            if (gain := builder.padded_share) < LEAST_PADDING and not named:
                return None
            consent = "" if search.ignores_padding else match.detail
        unsafe = UNSAFE if rule.safety is Safety.UNSAFE else ""
        candidate = with_changes(base, change)
        gain = OPTION_GAIN if unsafe else gain
        return Proposal(change, candidate, gain, layers, refusal, unsafe, consent)

    def _prepared(self, base: Candidate, keys: tuple[str, ...], history: TrialLog) -> Candidate:
        for rule in (RULES[key] for key in keys):
            trials = history.of(change := fix_change(rule), base)
            spoils = any(each.status in (Outcome.OVER_LIMIT, Outcome.FAILED) for each in trials)
            if not spoils and (match := self.builder.match(base, rule)):
                left_alone = any(map(self.builder.scope.why_left_alone, match.nodes))
                base = base if rule.all_or_none and left_alone else with_changes(base, change)
        return base
