"""How the cases of a sweep differ, and the names that tell them apart."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from onnxprof.results.case import Case


def varying(cases: Iterable[Case]) -> set[str]:
    """The fields in which the cases differ."""
    values = [case.values() for case in cases]
    fields = {field for each in values for field in each}
    return {field for field in fields if len({each.get(field) for each in values}) > 1}


def series(cases: Mapping[int, Case], field: str) -> list[list[int]]:
    """The keys of the cases that differ in `field` alone, for each set of two or more."""
    groups: dict[frozenset[object], list[int]] = defaultdict(list)
    for index, case in cases.items():
        values = case.values()
        if values.pop(field, None) is not None:
            groups[frozenset(values.items())].append(index)
    ordered = (sorted(g, key=lambda i: cases[i].size(field) or 0) for g in groups.values())
    return [group for group in ordered if len({cases[index] for index in group}) > 1]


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


def label_words(cases: list[Case], without: str = "") -> list[list[str]]:
    """For each case, the words that tell it from the others."""
    shown = varying(cases) - {without}
    # If each model ran on one host, naming the model already names the host.
    if len({(case.model, case.host) for case in cases}) == len({case.model for case in cases}):
        shown.discard("host")
    if not shown and not without:
        shown = {"batch"}
    return [
        [word for field, word in case.words().items() if field in shown]
        or ([] if without else [case.model])
        for case in cases
    ]


def labels(cases: list[Case], without: str = "") -> list[str]:
    """A short name for each case. It is for display only, since two cases can share one."""
    return [", ".join(words) for words in label_words(cases, without)]
