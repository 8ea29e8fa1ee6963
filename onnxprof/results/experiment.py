"""One thing that was varied to find out why a call is slow, and what that measured."""

from typing import Literal

from msgspec import Struct, field


class Experiment(Struct, frozen=True, omit_defaults=True):
    # The key of a pass, or of a diagnostic.
    key: str
    # Words for the change, which complete "a call takes 3 ms ...".
    change: str
    # The time as it was and with the change, for each undisturbed round.
    before_ms: list[float]
    after_ms: list[float]
    # If the change is a pass, whether that keeps the outputs.
    effect: Literal["", "exact", "lossy"] = ""
    # The layers that were extracted from the model and timed. Without any, whole calls were timed.
    extracted: list[str] = field(default_factory=list, name="lifted")
    # The layers that the change is for: those, and others like them.
    layers: list[str] = []
    # Words for `{detail}` in its diagnostic's sentences.
    detail: str = ""
    # How many whole calls one time stands for.
    calls: int = 1
