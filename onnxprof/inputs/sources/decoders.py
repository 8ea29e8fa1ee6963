"""Finds the decoder among a language model's files, and the files that go with it."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

# As optimum names them. The end of a name, such as _quantized, marks one set of files.
_DECODER = re.compile(r"decoder(_with_past)?(_model)?(_merged)?", re.IGNORECASE)


def decoders_among(files: Sequence[str]) -> list[str]:
    """Return the decoder files that can run every step after the first, or else all the files."""
    for word in ("decoder.*merged", "with_past", "decoder"):
        if matching := [file for file in files if re.search(word, PurePath(file).name, re.I)]:
            plain = min(matching, key=len)
            copies = (file.startswith(plain.rpartition(".")[0]) for file in matching)
            return [plain] if all(copies) else matching
    return list(files)


def related_names(name: str) -> dict[str, list[str]]:
    """Return the names that a decoder's companion files may have, by role, the likeliest first."""
    if not (match := _DECODER.search(name)):
        return {}
    start, end, model = name[: match.start()], name[match.end() :], match[2] or ""
    stems = {"encoder": "encoder"}
    if not match[3]:
        stems |= {"first": "decoder"} if match[1] else {"cached": "decoder_with_past"}
    return {
        role: [start + stem + model + ending for ending in (end, ".onnx")]
        for role, stem in stems.items()
    }


def related_files(decoder: Path) -> dict[str, Path]:
    existing = {
        role: [path for name in names if (path := decoder.with_name(name)).is_file()]
        for role, names in related_names(decoder.name).items()
    }
    return {role: paths[0] for role, paths in existing.items() if paths}
