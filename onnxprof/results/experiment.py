"""The saved result of one what-if experiment."""

from typing import Literal

from msgspec import Struct, field


class Experiment(Struct, frozen=True, omit_defaults=True):
    """The times with and without one change, which was made to find out why a call is slow."""

    # The key of a pass, or of a diagnostic.
    key: str
    # Words for the change, which complete "a call takes 3 ms ...".
    change: str
    # The time as it was and with the change, for each undisturbed round.
    before_ms: list[float]
    after_ms: list[float]
    # Whether the pass keeps the outputs. It is empty if the change is no pass.
    effect: Literal["", "exact", "lossy"] = ""
    # The layers that were extracted from the model and timed. Without any, whole calls were timed.
    extracted: list[str] = field(default_factory=list, name="lifted")
    # The layers that the change applies to: the extracted ones, and others like them.
    layers: list[str] = []
    # Words for `{detail}` in the diagnostic's sentences.
    detail: str = ""
    # How many whole calls one time stands for.
    calls: int = 1
