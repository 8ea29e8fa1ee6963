"""Writes best.py, which makes a program open the winners."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import oslex
from onnx import TensorProto, helper

from onnxprof.measure.session_config import SessionConfig, with_here
from onnxprof.model.file import external_files, read_model
from onnxprof.program import spoiling, swap
from onnxprof.sources.zoo import sha256

HEADING = '''"""Runs a program with the models that onnxprof tune made faster.

    python best.py app.py ARGUMENTS, or -m MODULE ARGUMENTS, or -- COMMAND

Or call best.apply() before the program opens its models. Keep best-models beside this file.
"""'''
# Python's own options that take a value.
_VALUED = ("-W", "-X")


@dataclass(frozen=True)
class Original:
    """What a model is known by."""

    name: str
    # Empty if it came from bytes or from a temporary file.
    path: str
    size: int
    sha256: str
    external: dict[str, str]
    names: list[list[str]]


def original_of(name: str, path: Path, lasting: bool, digest: str) -> Original:
    proto = read_model(path)
    weights = {tensor.name for tensor in proto.graph.initializer}
    names = [
        [x.name for x in side if x.name not in weights]
        for side in (proto.graph.input, proto.graph.output)
    ]
    external = {location: sha256(file) for location, file in external_files(proto, path).items()}
    place = str(path.absolute()) if lasting else ""
    return Original(name, place, path.stat().st_size, digest, external, names)


@dataclass(frozen=True)
class Swap:
    """One model, how the program opens it, and how it is to be opened."""

    original: Original
    before: SessionConfig
    after: SessionConfig
    # Relative to best.py, or absolute. Empty if only settings change.
    file: str = ""
    needs_wide_sums: bool = False
    # The outputs that the file lacks, as `missing_outputs` gives them.
    lacks: tuple[tuple[Any, ...], ...] = ()

    @property
    def changes(self) -> bool:
        return bool(self.file or self.after.changes_from(self.before)[0])

    def away_from(self, scratch: Path, cache: str) -> "Swap":
        """With `cache` for the folder in which its provider keeps what it has compiled."""
        if self.after.provider_options == self.before.provider_options:
            return self
        return replace(self, after=self.after.with_cache(scratch, cache))

    def with_options(self, options: dict[str, str]) -> "Swap":
        after = replace(self.after, session_options={**self.after.session_options, **options})
        return replace(self, after=after)


def _product() -> bytes:
    a, b, y = (
        helper.make_tensor_value_info(name, kind, [32, 32])
        for name, kind in zip(
            "aby", (TensorProto.UINT8, TensorProto.INT8, TensorProto.INT32), strict=True
        )
    )
    graph = helper.make_graph([helper.make_node("MatMulInteger", "ab", "y")], "g", [a, b], [y])
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    return bytes(model.SerializeToString())


def _source(module_file: str) -> str:
    """Without its first line, which is its docstring."""
    return Path(module_file).read_text(encoding="utf-8").partition("\n")[2]


def best_module(heading: str, swaps: Sequence[Swap], left_alone: Iterable[str] = ()) -> str:
    """`heading` is Python that comes first. `left_alone` has the hashes of the other models."""
    functions, entries = [], []
    for number, each in enumerate(swaps, 1):
        lines, arguments = each.after.changes_from(each.before)
        body = with_here("\n".join([*lines, f"return {{{arguments}}}"]), each.after)
        functions.append(f"def _tune_{number}(ort, options):\n{textwrap.indent(body, '    ')}")
        original = each.original
        fields = {
            "name": original.name,
            "original": original.path,
            "bytes": original.size,
            "sha256": original.sha256,
            "external": original.external,
            "names": original.names,
            "file": each.file,
            "provider": each.after.provider.full_name,
            "needs_wide_sums": each.needs_wide_sums,
            "lacks": each.lacks,
        }
        rows = "".join(f"        {key!r}: {value!r},\n" for key, value in fields.items())
        entries.append(f"    {{\n{rows}        'tune': _tune_{number},\n    }},\n")
    data = f"WINNERS = [\n{''.join(entries)}]\nLEFT_ALONE = {sorted(set(left_alone))!r}"
    parts = [heading.rstrip(), _source(swap.__file__).strip(), *functions]
    parts += [f"{data}\n_PRODUCT = {_product()!r}", 'if __name__ == "__main__":\n    main()\n']
    return "\n\n\n".join(parts)


def write_site(swaps: Sequence[Swap], left_alone: Iterable[str], site: Path, spoil: bool) -> None:
    """With this folder on PYTHONPATH, a program runs as it would under best.py."""
    (best := site / "swaps.txt").write_text(best_module(HEADING, swaps, left_alone), "utf-8")
    more = f"{_source(spoiling.__file__)}\n_open = spoiling(_open)" if spoil else ""
    swap.write_site(best, site, more)


def launch_line(command: Sequence[str], best: Path) -> str:
    """The user's command, with best.py put into it."""
    path, place = f"./{best}" if str(best).startswith("-") else str(best), 1
    if not Path(command[0]).name.lower().startswith("python"):
        return oslex.join(["python", path, "--", *command])
    while place < len(command) and command[place].startswith("-") and command[place] != "-m":
        if command[place] == "-" or command[place].startswith(("-c", "-m")):
            return oslex.join([command[0], path, "--", *command])
        place += 2 if command[place] in _VALUED else 1
    return oslex.join([*command[:place], path, *command[place:]])
