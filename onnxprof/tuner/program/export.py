"""Writes best.py, which makes a program open the tuned models (winners) instead of its own."""

import ast
import hashlib
import shutil
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from onnx.parser import parse_model

from onnxprof.graph.file import external_files, read_model
from onnxprof.redaction import masked, shell_line, with_tilde
from onnxprof.runtime import literals
from onnxprof.runtime.devices.providers import THREADS
from onnxprof.runtime.literals import Writer
from onnxprof.runtime.session_code import branched, set_option
from onnxprof.runtime.session_config import DISABLED_OPTIMIZERS, SessionConfig
from onnxprof.tuner.program import swap, swap_checks, swap_launcher, swap_providers
from onnxprof.tuner.program.swap_checks import content_hash, usable_cores
from onnxprof.tuner.program.swap_launcher import is_python, split_flags

HEADING = '''"""Runs a program with the models that onnxprof tune made faster.

    python best.py app.py ARGUMENTS, or -m MODULE ARGUMENTS, or -- COMMAND

Or call best.apply() before the program opens its models. Keep best-models beside this file.
"""'''
# `swap.write_site` looks for this line.
_SHARED_PART = (
    "# Swapping the winners in. Everything from this line on also runs in child processes."
)
# These provider options choose the device, so they never replace a program's own.
_DEVICE_OPTIONS = ("device_id", "device_type")
# The model that `swap_checks.tiny_session` opens.
_INT8_MATMUL = """<ir_version: 7, opset_import: ["" : 13]>
g (uint8[32, 32] a, int8[32, 32] b) => (int32[32, 32] y) { y = MatMulInteger(a, b) }"""


@dataclass(frozen=True)
class Original:
    """The hashes and input and output names by which best.py recognizes an untuned model."""

    name: str
    # Empty if the model came from bytes or from a temporary file.
    path: str
    size: int
    sha256: str
    # The hashes of its external data by file name, and the names of its inputs and outputs.
    external: dict[str, str]
    names: list[list[str]]
    # The file that is searched, which can be a copy.
    file: Path = Path()

    @property
    def hashes(self) -> dict[str, str]:
        """Map the paths of the model's file and of its external data to their hashes."""
        external = {str(self.file.parent / name): digest for name, digest in self.external.items()}
        return {str(self.file): self.sha256, **external}

    def why_outdated(self) -> str:
        """Say which of the model's files has changed since it was hashed. Empty if none has."""
        changed = (path for path, digest in self.hashes.items() if content_hash(path) != digest)
        return next((f"{path} changed while it was being tuned" for path in changed), "")


def original_of(name: str, path: Path, lasting: bool, digest: str) -> Original:
    proto = read_model(path)
    weights = {tensor.name for tensor in proto.graph.initializer}
    sides = proto.graph.input, proto.graph.output
    names = [[value.name for value in side if value.name not in weights] for side in sides]
    external = {name: content_hash(file) for name, file in external_files(proto, path).items()}
    place = str(path.absolute()) if lasting else ""
    return Original(name, place, path.stat().st_size, digest, external, names, path.absolute())


@dataclass(frozen=True)
class Swap:
    """Describes how best.py replaces one model: its tuned file, and its old and new settings."""

    original: Original
    before: SessionConfig
    after: SessionConfig
    # The winner's file, relative to best.py or absolute. Empty if only settings change.
    file: str = ""
    # Whether the file's int8 weights overflow on a processor without VNNI.
    needs_wide_sums: bool = False
    # The outputs that the file lacks, as `missing_outputs` gives them.
    lacks: tuple[tuple[Any, ...], ...] = ()
    # Whether the user gave the thread count, which then holds on a machine of any size.
    fixed_threads: bool = False

    @property
    def changes(self) -> bool:
        return bool(self.file or self.edits())

    @property
    def changes_provider(self) -> bool:
        return self.after.provider.full_name != self.before.provider.full_name

    def edits(self) -> list[str]:
        """Return the changes to the session as lines of code, for making them by hand."""
        options, provider_options = self.tuned_options()
        lines = [set_option(key, text, literals.in_snippet) for key, text in options.items()]
        if THREADS in options and not self.fixed_threads:
            lines[list(options).index(THREADS)] += f"  # Only with {usable_cores()} usable cores."
        name = self.after.provider.full_name
        if self.changes_provider:
            lines.append(f"# Put {name} before {self.before.provider.full_name} in the providers.")
        if provider_options:
            added = literals.dictionary(provider_options, literals.in_snippet)
            lines.append(f"# Add {added} to the options of {name}.")
        if self.file and self.after.provider.cache_options:
            lines.append(f"# If {name} has a cache, give it a new folder for this file.")
        return lines

    def tuned_options(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the session options and the provider options that differ from the program's.

        Graph replay, such as CUDA graphs, is left out because it does not work with `session.run`.
        """
        after, before = self.after.without_binding().without_cache(), self.before
        own = {} if self.changes_provider else before.provider_options
        tunable = {k: v for k, v in after.provider_options.items() if k not in _DEVICE_OPTIONS}
        return (
            {k: v for k, v in after.session_options.items() if before.session_options.get(k) != v},
            {k: v for k, v in tunable.items() if own.get(k) != v},
        )

    def with_options(self, options: dict[str, str]) -> "Swap":
        after = replace(self.after, session_options={**self.after.session_options, **options})
        return replace(self, after=after)


def _source(module: ModuleType) -> str:
    """Return a module's code without its docstring, and without its imports from onnxprof."""
    lines = Path(str(module.__file__)).read_text(encoding="utf-8").splitlines()
    for node in reversed(ast.parse("\n".join(lines)).body):
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("onnxprof."):
            del lines[node.lineno - 1 : node.end_lineno]
    return "\n".join(lines[1:]).strip()


def _python(value: Any, write: Writer) -> str:
    """Return Python source for `value`, using `write` to turn each string into code."""
    if isinstance(value, dict):
        items = (f"{_python(key, write)}: {_python(item, write)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    return write(value, "") if isinstance(value, str) else repr(value)


def file_hashes(file: str, folder: Path) -> dict[str, str]:
    """Return the hashes of a tuned model and its external data, by path relative to `folder`."""
    external = external_files(read_model(folder / file), folder / file)
    names = [file, *((Path(file).parent / name).as_posix() for name in external)]
    return {name: content_hash(folder / name) for name in names}


def copy_files(files: Iterable[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(file, folder)


def with_keyed_cache(config: SessionConfig, hashes: Iterable[str]) -> SessionConfig:
    """Return `config` with a compile cache folder that is unique to the model and its settings."""
    # A secret is left out, as its hash could be used to guess it.
    key = hashlib.sha256(repr((list(hashes), config.as_data())).encode()).hexdigest()
    return config.with_cache(f"{literals.CACHE}cache-{key[:16]}")


def _tuning_lines(winner: Swap, write: Writer) -> list[str]:
    after = winner.after
    options, provider_options = winner.tuned_options()
    if winner.file or provider_options or winner.changes_provider:
        # A cache of the program's own holds what was compiled for the original.
        cache = after.provider_options.keys() - after.without_cache().provider_options.keys()
        provider_options |= {key: after.provider_options[key] for key in sorted(cache)}
    return [
        *(set_option(key, text, write) for key, text in options.items()),
        f"tuned = {{'provider_options': {literals.dictionary(provider_options, write)}}}",
    ]


def _tuning_function(name: str, winner: Swap, write: Writer) -> str:
    """Return the source of a function for best.py that applies one model's tuned options."""
    before, after, lines = winner.before, winner.after, _tuning_lines(winner, write)
    if not winner.fixed_threads:
        plain = replace(winner, before=before.without_threads(), after=after.without_threads())
        test = f"if usable_cores() == {usable_cores()}:"
        lines = branched(test, lines, _tuning_lines(plain, write))
    if winner.changes_provider:
        lines += after.libraries()
    if winner.changes_provider and after.provider.plugin:
        lines += [*after.plugin_devices(), "tuned['devices'] = devices[:1]"]
    body = textwrap.indent("\n".join([*lines, "return tuned"]), "    ")
    return f"def {name}(ort, options):\n{body}"


def _provider_record(winner: Swap) -> dict[str, Any]:
    """Return a tuned model's execution provider as the dict that `ordered_providers` takes."""
    provider, options = winner.after.provider, winner.after.provider_options
    fallbacks = [provider.fallback] if provider.fallback else []
    replaced = [winner.before.provider.full_name, *fallbacks]
    return {
        "name": provider.full_name,
        "replaces": replaced if winner.changes_provider else [],
        "on_device": not provider.on_cpu(options),
        # These two are for a program that names no provider.
        "fallbacks": fallbacks,
        "placement": {key: options[key] for key in _DEVICE_OPTIONS if key in options},
    }


def best_module(
    heading: str,
    swaps: Sequence[Swap],
    left_alone: Iterable[str],
    folder: Path | None,
    checks: Mapping[str, Any] | None = None,
) -> str:
    """Return the source of best.py, which makes a program open the tuned models in `swaps`.

    `heading` is the text that the file starts with.
    `left_alone` lists model hashes that must not trigger the warning that a model has changed.
    `folder` holds the tuned files, laid out as they will be beside best.py. If it is None, the
    source is only for onnxprof's own test runs, and contains real secrets and paths.
    `checks` maps each function in `heading` to its arguments for `swap_checks.checked`.
    """
    write: Writer = literals.in_best_py if folder else literals.exact
    functions, entries = [], []
    for number, winner in enumerate(swaps, 1):
        original = winner.original
        hashes = file_hashes(winner.file, folder or Path()) if winner.file else {}
        if folder:
            after = with_keyed_cache(winner.after, (hashes or original.hashes).values())
            winner = replace(winner, after=after)
        functions.append(_tuning_function(f"_tune_{number}", winner, write))
        fields = {
            "name": masked(original.name),
            "original": original.path,
            "bytes": original.size,
            "sha256": original.sha256,
            "external": original.external,
            "names": original.names,
            "file": winner.file,
            "hashes": hashes,
            "provider": _provider_record(winner),
            "sets_disabled_optimizers": DISABLED_OPTIMIZERS in winner.tuned_options()[0],
            "needs_wide_sums": winner.needs_wide_sums,
            "lacks": winner.lacks,
        }
        rows = "".join(f"        {k!r}: {_python(v, write)},\n" for k, v in fields.items())
        entries.append(f"    {{\n{rows}        'tune': _tune_{number},\n    }},\n")
    data = [f"WINNERS = [\n{''.join(entries)}]", f"LEFT_ALONE = {sorted(set(left_alone))!r}"]
    data += [f"CHECKS = {_python(checks, write)}"] if checks else []
    data += [f"_INT8_MATMUL = {parse_model(_INT8_MATMUL).SerializeToString()!r}"]
    parts = [heading.rstrip(), _source(swap_launcher), f"{_SHARED_PART}\n{_source(swap_checks)}"]
    parts += [_source(swap_providers), _source(swap), *functions]
    return "\n\n\n".join([*parts, "\n".join(data), 'if __name__ == "__main__":\n    main()\n'])


def write_site(swaps: Sequence[Swap], left_alone: Iterable[str], site: Path) -> None:
    """Write a sitecustomize.py into `site` that makes Python use the tuned models."""
    (best := site / "swaps.txt").write_text(best_module(HEADING, swaps, left_alone, None), "utf-8")
    swap.write_site(best, site)


def launch_line(command: Sequence[str], best: Path) -> str:
    """Return the shell line that runs `command` under best.py. The caller must mask any secrets."""
    path = f"./{best}" if str(best).startswith("-") else with_tilde(str(best))
    if not is_python(command[0]):
        return shell_line(["python", path, "--", *command])
    flags, target = split_flags(command[1:])
    if not target or target[0] in ("-", "--", "-c"):
        return shell_line([command[0], path, "--", *command])
    return shell_line([command[0], *flags, path, *target])
