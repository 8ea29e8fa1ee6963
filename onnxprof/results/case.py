"""A case: one frozen point of a sweep, and its names."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from msgspec import Struct

from onnxprof.text import counted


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
            "threads": self.threads and counted(self.threads, "thread"),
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


def identifiers(cases: list[Case]) -> list[str]:
    """A full, unique name for each case, which is the same in every run."""
    hosts = len({case.host for case in cases}) > 1
    counts: Counter[str] = Counter()
    names = []
    for case in cases:
        name = ", ".join(word for field, word in case.words().items() if hosts or field != "host")
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name} #{counts[name]}")
    return names


def series(cases: Mapping[int, Case], field: str) -> list[list[int]]:
    """The keys of the cases that differ in `field` alone, for each set of two or more."""
    groups: dict[frozenset[tuple[str, str]], list[int]] = defaultdict(list)
    for index, case in cases.items():
        words = case.words()
        if words.pop(field, None):
            groups[frozenset(words.items())].append(index)
    ordered = (sorted(g, key=lambda i: cases[i].value(field) or 0) for g in groups.values())
    return [group for group in ordered if len({cases[index] for index in group}) > 1]


def labels(cases: list[Case], without: str = "") -> list[str]:
    """A short name for each case, from the fields that tell them apart."""
    shown = varying(cases) - {without}
    # A host that follows from the model says nothing more.
    if len({(case.model, case.host) for case in cases}) == len({case.model for case in cases}):
        shown.discard("host")
    if not shown and not without:
        shown = {"batch"}
    return [
        ", ".join(word for field, word in case.words().items() if field in shown)
        or ("" if without else case.model)
        for case in cases
    ]
