"""A case: one frozen point of a sweep, and its names."""

from collections.abc import Iterable

from msgspec import Struct


class Case(Struct, frozen=True, omit_defaults=True):
    """What was run. A field is None where an imported log or trace does not say."""

    model: str
    provider: str | None = None
    batch: int | None = None
    threads: int | None = None
    precision: str | None = None
    opt: str | None = None
    dims: tuple[tuple[str, int], ...] = ()
    # What else sets it apart: prefill or decode, a comparison's side, an operator's pass.
    variant: str = ""
    host: str = ""

    def words(self) -> dict[str, str]:
        """Each field that is set, as people read it."""
        words = {
            "model": self.model,
            "variant": self.variant,
            "provider": self.provider,
            "precision": self.precision,
            "threads": self.threads and f"{self.threads} thread{'s' * (self.threads > 1)}",
            "opt": self.opt and f"opt {self.opt}",
            **{f"dim {name}": f"{name}={size}" for name, size in self.dims},
            "host": self.host and f"on {self.host}",
            "batch": self.batch and f"batch {self.batch}",
        }
        return {field: word for field, word in words.items() if word}

    def value(self, axis: str) -> int | None:
        """The position on `batch`, `threads` or `dim NAME`."""
        positions = {f"dim {name}": size for name, size in self.dims}
        return {"batch": self.batch, "threads": self.threads, **positions}.get(axis)


def varying(cases: Iterable[Case]) -> set[str]:
    """The fields in which the cases differ."""
    words = [case.words() for case in cases]
    fields = {field for each in words for field in each}
    return {field for field in fields if len({each.get(field) for each in words}) > 1}


def labels(cases: list[Case], without: str = "") -> list[str]:
    """A short name for each case, from the fields that tell them apart."""
    shown = varying(cases) - {without}
    if not shown and not without:
        shown = {"batch"}
    return [
        ", ".join(word for field, word in case.words().items() if field in shown)
        or ("" if without else case.model)
        for case in cases
    ]
