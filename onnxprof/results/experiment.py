"""One thing that was varied to find out why a call is slow, and what that measured."""

from msgspec import Struct


class Experiment(Struct, frozen=True, omit_defaults=True):
    # That of a rule.
    key: str
    # The time as it was and with the change, for each undisturbed round.
    before_ms: list[float]
    after_ms: list[float]
    # The layers that were lifted out of the model and timed. Without any, whole calls were timed.
    lifted: list[str] = []
    # The layers that the change is for: those, and others like them.
    layers: list[str] = []
    # Words for `{detail}` in its sentences.
    detail: str = ""
    # How many whole calls one time stands for.
    calls: int = 1
