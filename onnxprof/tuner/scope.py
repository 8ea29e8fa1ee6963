"""Which layers a search may change: those that the user allows, and that the samples exercise."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from onnxprof.errors import InputError, choices
from onnxprof.graph.graph import Graph, Node
from onnxprof.results.tune import TuneRequest
from onnxprof.text import some


def _matches(node: Node, patterns: Iterable[str]) -> bool:
    """By its name, its module, or any module above that, in any letter case."""
    parts = node.module.split(".")
    names = [node.name, *(".".join(parts[: end + 1]) for end in range(len(parts)))]
    return any(
        name == pattern or fnmatchcase(name.lower(), pattern.lower())
        for pattern in patterns
        for name in filter(None, names)
    )


def check_patterns(graph: Graph, request: TuneRequest) -> None:
    for flag, patterns in (("--only", request.only_layers), ("--skip", request.skip_layers)):
        for pattern in patterns:
            if not any(_matches(node, [pattern]) for node in graph.nodes):
                names = dict.fromkeys(n.module.partition(".")[0] or n.name for n in graph.nodes)
                raise InputError(
                    f"{flag}-layers {pattern} matches no layer or module; * stands for any text. "
                    f"{choices(pattern, names)}"
                )


def never_run(graph: Graph, kernels: Iterable[str]) -> set[str]:
    """The layers in the bodies that ran none of these kernels, which are named as their layers."""
    keys = set(kernels)
    ran = {(node.owner, node.body) for node in graph.nodes if node.key in keys}
    return {node.name for node in graph.nodes if node.owner and (node.owner, node.body) not in ran}


class LayerScope:
    def __init__(
        self, request: TuneRequest, unrun: set[str], unchecked: set[str], blank: Sequence[str]
    ) -> None:
        """`unchecked` are the layers that feed the `blank` outputs, which never held a number."""
        self._request, self._unrun, self._unchecked, self.blank = request, unrun, unchecked, blank

    def why_left_alone(self, node: Node) -> str:
        """Empty if it may change."""
        request = self._request
        if request.only_layers and not _matches(node, request.only_layers):
            return "--only-layers leaves out"
        if _matches(node, request.skip_layers):
            return "--skip-layers leaves out"
        if node.name in self._unrun:
            return "no sample runs"
        if node.name in self._unchecked:
            return f"{some(self.blank)} is empty or NaN for every sample, so nothing could check"
        return ""

    def excluded(self, graph: Graph) -> set[str]:
        return {node.name for node in graph.nodes if self.why_left_alone(node)}

    @property
    def unrun(self) -> int:
        return len(self._unrun)
