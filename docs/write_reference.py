"""Writes the reference pages for flags, columns, passes and diagnostics. Run `make docs`."""

import importlib
import pkgutil
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from cyclopts import Group

from onnxprof import cli, passes
from onnxprof.passes.base import Effect, Pass, Quantizer
from onnxprof.passes.layer_rewrites.layer import LayerMatcher
from onnxprof.passes.registry import PASSES
from onnxprof.profiler import diagnostics
from onnxprof.results import columns

DOCS = Path(__file__).parent
GENERATED = "<!-- Written by `make docs` from {}. Edit the source instead. -->"
LAYER_REWRITES = "Rewrites of single layers"
PROFILE = "profile"
FLAG_INTRO = """# Flags

This page lists every flag, with the text that `--help` prints. The `profile` command is the
default one, `onnxprof MODEL...`, and its name is not typed. [Commands](commands.md) has the rules
that all commands share. A flag that takes `VALUE...` accepts several values."""
COLUMN_INTRO = """# Columns

Each table is a CSV file in [the result folder](files.md), and most are also DataFrames in
[Python](python.md), as in `result.kernels`. Times are for one call of the model unless a table says
otherwise, and an unknown value is empty. Later releases may add columns."""
PASS_INTRO = """# Passes

A pass is a rewrite of the model that `tune` tries on a copy. Its key is the value of `--fix`, and
its name in `fixes.csv`. [Fixes](../concepts/fixes.md) says how passes are validated, and lists the
session settings that are tried beside them."""
DIAGNOSTIC_INTRO = """# Diagnostics

A diagnostic says what is slow and why. Its key is the `cause` in `findings.csv`.
[Findings](../concepts/findings.md) says how they are ranked, and [Passes](passes.md) has the
rewrites that remove the causes. Some diagnostics need an [experiment](../concepts/experiments.md),
which is a change that the profile times by itself."""


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (headings, *rows)]
    return "\n".join([lines[0], "|---" * len(headings) + "|", *lines[1:]])


def _flags() -> Iterator[str]:
    """Yield a table of the commands, and then one for each group of flags in `--help`."""
    app = cli.make_app()
    commands = {PROFILE: app} | {name: app[name] for name in app if not name.startswith("-")}
    usages = []
    groups: dict[Group, dict[tuple[str, str], list[str]]] = {}
    for name, command in commands.items():
        arguments = []
        for argument in command.assemble_argument_collection().filter_by(show=True):
            parameter = argument.parameter
            if not argument.name.startswith("--"):
                arguments.append(f"`{argument.name}`: {parameter.help}")
                continue
            value = (
                "" if argument.is_flag() else " VALUE" + "..." * bool(parameter.consume_multiple)
            )
            flags = groups.setdefault(parameter.group[0], {})
            flags.setdefault((f"`{argument.name}{value}`", parameter.help), []).append(name)
        purpose = command.default_command.__doc__.splitlines()[0]
        usages.append([f"`{name}`", purpose, "<br>".join(arguments)])
    yield _table(["Command", "Purpose", "Arguments"], usages)
    for group in sorted(groups, key=lambda group: (group.sort_key < 0, group.sort_key)):
        rows = [[*flag, ", ".join(names)] for flag, names in sorted(groups[group].items())]
        yield f"## {group.name}"
        yield _table(["Flag", "Meaning", "Commands"], rows)


def _columns() -> Iterator[str]:
    """Yield a section for each table. A column without a description is a KeyError."""
    tables = tomllib.loads((DOCS / "columns.toml").read_text(encoding="utf-8"))
    shared = tables.pop("shared")
    yield " · ".join(f"[{name}](#{name})" for name in tables)
    for name, own in tables.items():
        rows = [[f"`{key}`", (shared | own)[key]] for key in getattr(columns, name.upper())]
        yield from (f"## {name}", own["_"], _table(["Column", "Meaning"], rows))


def _modules(package: ModuleType, listing: str) -> list[ModuleType]:
    """Return the modules of a package that have a list of this name."""
    names = (
        found.name for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    )
    modules = map(importlib.import_module, names)
    return [module for module in modules if isinstance(getattr(module, listing, None), list)]


def _section(module: ModuleType, keys: list[str], level: str) -> Iterator[str]:
    """Yield a source file's header as paragraphs of Markdown."""
    parts = re.split(r"\n\n|\n(?=(?:Finds|Why it is slow|Example|Leaves alone):)", module.__doc__)
    summary, *paragraphs = (" ".join(part.split()) for part in parts)
    yield f"{level} {', '.join(f'`{key}`' for key in keys)}"
    yield f"{summary} ([source](../../{module.__name__.replace('.', '/')}.py))"
    yield "\n".join(re.sub(r"^(?:([A-Z][a-z ]+): )?", _bullet, text) for text in paragraphs)


def _bullet(label: re.Match[str]) -> str:
    return f"- **{label[1]}:** " if label[1] else "- "


def _rewrites(module: ModuleType) -> Iterator[str]:
    """Yield a table of a file's passes, if it has several. A layer rewrite has a docstring."""
    if len(module.PASSES) > 1:
        has_docstrings = _heading(module.PASSES[0]) == LAYER_REWRITES
        texts = {x.key: x.apply.__doc__ if has_docstrings else x.summary for x in module.PASSES}
        rows = [[f"`{key}`", " ".join(text.split())] for key, text in texts.items()]
        yield _table(["Key", "What it does"], rows)


def _heading(rewrite: Pass) -> str:
    if isinstance(rewrite, Quantizer):
        return "Quantization and fp16"
    if isinstance(rewrite.find, LayerMatcher):
        return LAYER_REWRITES
    return {
        Effect.LOSSY: "Other passes that change the outputs a little",
        Effect.OTHER_OUTPUTS: "Passes that are timed but never kept",
    }.get(rewrite.effect, "Passes that keep the outputs")


def pages() -> dict[Path, str]:
    groups: dict[str, list[str]] = {}
    modules = _modules(passes, "PASSES")
    for module in sorted(modules, key=lambda module: list(PASSES).index(module.PASSES[0].key)):
        keys = [rewrite.key for rewrite in module.PASSES]
        groups.setdefault(_heading(module.PASSES[0]), []).extend(
            [*_section(module, keys, "###"), *_rewrites(module)]
        )
    of_passes = [text for heading, texts in groups.items() for text in (f"## {heading}", *texts)]
    of_diagnostics = [
        text
        for module in _modules(diagnostics, "DIAGNOSTICS")
        for text in _section(module, [x.key for x in module.DIAGNOSTICS], "##")
    ]
    parts = {
        "flags": ("onnxprof/cli", FLAG_INTRO, _flags()),
        "columns": ("onnxprof/results/columns.py and docs/columns.toml", COLUMN_INTRO, _columns()),
        "passes": ("the headers in onnxprof/passes", PASS_INTRO, of_passes),
        "diagnostics": ("onnxprof/profiler/diagnostics", DIAGNOSTIC_INTRO, of_diagnostics),
    }
    return {
        DOCS / f"reference/{name}.md": "\n\n".join([GENERATED.format(source), intro, *texts]) + "\n"
        for name, (source, intro, texts) in parts.items()
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")
