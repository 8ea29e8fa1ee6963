"""Which file of a language model's export is its decoder, and which others that needs."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePath

# As optimum names them. The end of a name, such as _quantized, marks one set of files.
_DECODER = re.compile(r"decoder(_with_past)?(_model)?(_merged)?", re.IGNORECASE)


def decoders_among(files: Sequence[str]) -> list[str]:
    """The files that can run every step but the first. Without one of that name, all of them."""
    for word in ("decoder.*merged", "with_past", "decoder"):
        if matching := [file for file in files if re.search(word, PurePath(file).name, re.I)]:
            plain = min(matching, key=len)
            copies = (file.startswith(plain.rpartition(".")[0]) for file in matching)
            return [plain] if all(copies) else matching
    return list(files)


def related_names(name: str) -> dict[str, list[str]]:
    """For each role, the names that a file beside this decoder may have, the likeliest first."""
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
