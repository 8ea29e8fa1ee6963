"""Finds how the cases of a sweep differ, and makes names that tell them apart."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from onnxprof.results.case import Case

_PYTORCH = {"torch": "PyTorch (eager)", "torch-compile": "PyTorch (compiled)"}


def runtime_name(case: Case) -> str:
    """Name a case's provider beside PyTorch, where "cpu" alone would not say which is which."""
    return _PYTORCH.get(case.provider or "", f"ONNX Runtime ({case.provider})")


def varying(cases: Iterable[Case]) -> set[str]:
    """Return the fields in which the cases differ."""
    values = [case.values() for case in cases]
    fields = set[str]().union(*values)
    return {field for field in fields if len({of_case.get(field) for of_case in values}) > 1}


def series(cases: Mapping[int, Case], field: str) -> list[list[int]]:
    """Return the indices of each group of two or more cases that differ only in `field`."""
    groups: dict[frozenset[object], list[int]] = defaultdict(list)
    for index, case in cases.items():
        values = case.values()
        if values.pop(field, None) is not None:
            groups[frozenset(values.items())].append(index)
    ordered = (sorted(g, key=lambda i: cases[i].amount(field) or 0) for g in groups.values())
    return [group for group in ordered if len({cases[index] for index in group}) > 1]


def identifiers(cases: list[Case]) -> list[str]:
    """Return a full, unique name for each case, which is the same in every run."""
    hosts = len({case.host for case in cases}) > 1
    counts: Counter[str] = Counter()
    names = []
    for case in cases:
        name = ", ".join(word for field, word in case.words().items() if hosts or field != "host")
        counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name} #{counts[name]}")
    return names


def label_words(cases: list[Case], without: str = "", stable: bool = False) -> list[list[str]]:
    """Return, for each case, the settings that differ from other cases, as in `["batch 8"]`.

    The field that `without` names is left out. `stable` gives the words of the identifiers, for
    a label that goes into a CSV file.
    """
    shown = varying(cases) - {without}
    # If each model ran on one host, naming the model already names the host.
    if len({(case.model, case.host) for case in cases}) == len({case.model for case in cases}):
        shown.discard("host")
    if not shown and not without:
        shown = {"batch"}
    has_pytorch = any(case.provider in _PYTORCH for case in cases)

    def words(case: Case) -> dict[str, str]:
        if stable:
            return case.words()
        return case.shown_words() | (
            {"provider": runtime_name(case)} if has_pytorch and case.provider else {}
        )

    return [
        [word for field, word in words(case).items() if field in shown]
        or ([] if without else [case.model])
        for case in cases
    ]


def labels(cases: list[Case], without: str = "", stable: bool = False) -> list[str]:
    """Return a short name for each case. It is for display only, since two cases can share one."""
    return [", ".join(words) for words in label_words(cases, without, stable)]
