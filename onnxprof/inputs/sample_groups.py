"""Groups files that hold one array each into samples, and matches each file to a model input."""

import re
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxprof.errors import InputError
from onnxprof.inputs.array_files import read_array
from onnxprof.inputs.declared import Declared
from onnxprof.text import some

_NUMBERED = re.compile(r"inputs?[\W_]?(\d+)", re.IGNORECASE)
# What people call the files that go with a sample and are no input. Some also name classes, as in
# clutter and target, in and out, or n and y.
_NEVER_CLASSES = "output outputs expected prediction logits label labels gt".split()
ANSWERS = [*_NEVER_CLASSES, *"out golden ref reference pred target targets y".split()]
# What they call the samples, and their files' endings. These words tell no sample from another.
_SAMPLES = set("image images img input inputs x data features sample samples npy npz pb".split())
# A folder that is split by kind of array has at most this many parts.
MAX_KINDS = 4


@dataclass(frozen=True)
class ArrayFile:
    """A file that holds one array."""

    path: Path
    # What a tensor file calls its array.
    own_name: str = ""


# One sample's files, by the name of the input or the other array that each holds.
Group = dict[str, Path]
# What is left of a file's path without its array's name. A sample's files have the same.
Key = tuple[str, ...]
Groups = dict[Key, Group]
# A file of labels or expected outputs: its array's name, its key and its path.
Answer = tuple[str, Key, Path]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", text.lower())


def _role(parts: Key, names: Sequence[str], folders: Set[Key]) -> tuple[str, Key]:
    """Find one of `names` in a file's path. Return that name and the remaining path components.

    For the name "mask", the path ("cat_1_mask",) gives ("mask", ("cat_1",)). A parent folder's name
    is searched only if that folder is in `folders`.
    """
    for at in reversed(range(len(parts))):
        words, is_file = _words(parts[at]), at == len(parts) - 1
        if not is_file and parts[: at + 1] not in folders:
            continue
        for name in sorted(names, key=lambda name: (name != parts[at], -len(name))):
            size = len(wanted := _words(name))
            # A name that is a bare number is in too many files' names by chance.
            may_be_part = is_file and not name.isdecimal()
            fits = size if may_be_part else size == len(words)
            for start in range(len(words) - size + 1) if fits else ():
                if words[start : start + size] == wanted:
                    rest = "_".join(words[:start] + words[start + size :])
                    return name, (*parts[:at], rest, *parts[at + 1 :])
    return "", parts


def _not_classes(folders: Set[Key]) -> set[Key]:
    """Return `folders` without those that seem to hold the samples of one class, like `cat/`.

    A folder counts as a class if it has many siblings, or if a sibling's name ends in its name, as
    `no_mask` ends in `mask`.
    """
    siblings = defaultdict(list)
    for folder in folders:
        siblings[folder[:-1]].append(folder[-1].lower())

    def is_class(name: str, beside: list[str]) -> bool:
        return len(beside) > MAX_KINDS or any(other.endswith(name) for other in {*beside} - {name})

    return {folder for folder in folders if not is_class(folder[-1].lower(), siblings[folder[:-1]])}


def grouped(
    root: Path,
    files: list[ArrayFile],
    inputs: list[Declared],
    outputs: Sequence[str],
    labels: str | None,
    archives: list[Path],
) -> list[Group]:
    """Group single-array files into samples, and return {array name: file} for each sample.

    For example, image/1.npy and mask/1.npy are the arrays `image` and `mask` of sample 1. Labels
    and expected outputs are included. `archives` are the files that each hold a whole sample.
    """
    needed = _needed(inputs)
    # Beside a model's only input, a mask is the right answer. Beside several, it is one of them.
    others = [*outputs, *filter(None, [labels]), *ANSWERS, *["mask", "masks"] * (len(needed) == 1)]
    groups, answers = _inputs_and_answers(root, files, inputs, others, archives)
    # With several inputs, or tensors that carry an input's name, it is plain which are the inputs.
    is_plain = len(needed) > 1 or any(file.own_name == needed[0].name for file in files)
    if not (is_plain or needed[0].sequence):
        while (name := _class_name(root, groups, answers, needed[0], labels)) in others:
            others = [other for other in others if other != name]
            groups, answers = _inputs_and_answers(root, files, inputs, others, archives)
    _attach(answers, groups)
    place = {file.path: at for at, file in enumerate(files)}
    return sorted(groups.values(), key=lambda group: place[next(iter(group.values()))])


def _needed(inputs: list[Declared]) -> list[Declared]:
    return [declared for declared in inputs if not declared.optional] or inputs


def _inputs_and_answers(
    root: Path,
    files: list[ArrayFile],
    inputs: list[Declared],
    others: Sequence[str],
    archives: list[Path],
) -> tuple[Groups, list[Answer]]:
    """Split files by their names into model inputs and answers (labels or expected outputs).

    The inputs are grouped by sample. `others` has the names that mark an answer, such as "labels".
    """
    names = [declared.name for declared in inputs]
    needed = [declared.name for declared in _needed(inputs)]
    groups: Groups = defaultdict(dict)
    answers: list[Answer] = []
    nameless = []
    known = set(map(_series, archives))
    paths = [file.path.relative_to(root).with_suffix("").parts for file in files]
    folders = {parts[:depth] for parts in paths for depth in range(1, len(parts))}
    of_answers = _not_classes(folders)
    for file, parts in zip(files, paths, strict=True):
        name, key = _input_of(file, parts, names, folders)
        # The mask of image_1 can be called image_1_mask, or lie in a folder of masks.
        if (not name or len(needed) == 1) and file.own_name not in names:
            answer, rest = _role(key, others, of_answers)
            name, key = (answer, rest) if answer else (name, key)
        if name in names:
            if name in groups[key]:
                raise InputError(
                    f"{groups[key][name]} and {file.path} both hold {name}. Put each sample's "
                    "files into a folder of its own."
                )
            groups[key][name] = file.path
            is_by_folder = key[:-1] != parts[:-1]
            known.add(f"{name}/" if is_by_folder else _series(file.path))
        elif name:
            answers.append((name, key, file.path))
        else:
            nameless.append((key, file))
    if not (groups or nameless or archives) and len(needed) == 1:
        # Whatever they are called, they are all that there is.
        return {path.parts: {needed[0]: path} for _, _, path in answers}, []
    # Where the names tell inputs from other arrays, only more of the same series are inputs too.
    unknown = {_series(file.path) for _, file in nameless if not (file.own_name and groups)}
    if len(needed) == 1:
        is_clear = not known or unknown <= known
    else:
        is_clear = len(unknown) <= (0 if known else 1)
    if not is_clear:
        raise InputError(
            f"It is unknown which input {some(x.path.name for _, x in nameless)} in {root} "
            f"is for, if any. Name each file after its input ({some(needed, 8)}), and take other "
            "arrays out."
        )
    is_named = any(file.own_name in names for file in files)
    for key, file in nameless:
        if file.own_name and is_named:
            answers.append((file.own_name, key, file.path))
        else:
            groups[*key, file.path.suffix][needed[0]] = file.path
    return groups, answers


def _series(path: Path) -> str:
    return re.sub(r"\d+", "", path.stem.lower())


def _input_of(file: ArrayFile, parts: Key, inputs: list[str], folders: Set[Key]) -> tuple[str, Key]:
    """Return the model input that a file holds ("" if unknown), and a key naming its sample."""
    name, key = _role(parts, inputs, folders)
    numbered = _NUMBERED.fullmatch(parts[-1])
    if numbered and len(inputs) > 1 and (not name or file.path.suffix.lower() == ".pb"):
        # As in ONNX's test sets, the number is the input's place.
        place = int(numbered[1])
        name, key = inputs[place] if place < len(inputs) else file.own_name, (*parts[:-1], "")
    return file.own_name if file.own_name in inputs else name, key


def _attach(answers: list[Answer], groups: Groups) -> None:
    """Add each label or expected-output file to the sample in `groups` that it belongs to.

    Files are matched by the words in their paths, or else by the numbers: label_3 goes with
    image_3. A file that matches several samples is left out.
    """

    def marks(key: Key) -> tuple[Key, Key]:
        words = tuple(word for word in _words(" ".join(key)) if word not in _SAMPLES)
        return ("words", *words), ("numbers", *(str(int(x)) for x in words if x.isdecimal()))

    by_mark = defaultdict(list)
    for key, group in groups.items():
        for mark in marks(key):
            by_mark[mark].append(group)
    for name, key, path in answers:
        owners = next(filter(None, map(by_mark.get, marks(key))), [])
        if len(owners) == 1 and name not in owners[0]:
            owners[0][name] = path


def _class_name(
    root: Path, groups: Groups, answers: list[Answer], declared: Declared, labels: str | None
) -> str:
    """Find a class of samples whose files were mistaken for labels, and return its name or "".

    For example, target_1.npy may be a sample of the class "target". It is taken for one if its
    array looks like an input and no sample has a matching name. If one has, raise `InputError`.
    """

    def words(path: Path) -> list[str]:
        return _words(path.relative_to(root).with_suffix("").as_posix())

    samples = [group[declared.name] for group in groups.values() if declared.name in group]
    sample_words = [words(path) for path in samples]
    sample_names = {*map(tuple, sample_words), *(tuple(_words(" ".join(key))) for key in groups)}
    input_words = {word for word in (*_SAMPLES, *_words(declared.name)) if not word.isdecimal()}
    doubtful = defaultdict(list)
    for name, key, path in answers if samples else ():
        if name.lower() not in (*_NEVER_CLASSES, (labels or "").lower()):
            doubtful[name].append((_words(" ".join(key)), path))
    for name, files in doubtful.items():
        example = files[0][1]
        # As in images/ beside target/, or in cat_1 beside cat_1_mask.
        marks = input_words.difference(*(words(path) for _, path in files))
        is_named = all(marks.intersection(sample) for sample in sample_words)
        extends = all(tuple(rest) in sample_names for rest, _ in files)
        if is_named or extends or not _are_alike(example, samples[0], declared):
            continue
        if not _any_counterpart([rest for rest, _ in files], sample_words, name):
            return name
        raise InputError(
            f"{example} could be a sample of a class called {name}, or the expected output of a "
            f"sample such as {samples[0]}. If {name} is a class, rename it, for example to "
            "class1. If it holds expected outputs, rename it to labels, or move it away."
        )
    return ""


def _are_alike(first: Path, second: Path, declared: Declared) -> bool:
    """Return whether two files' arrays agree in kind, rank and the axes that the model fixes."""
    array, other = (np.asarray(read_array(path, None)) for path in (first, second))
    axes = zip(array.shape[::-1], other.shape[::-1], (declared.dims or [])[::-1], strict=False)
    return (array.dtype.kind, array.ndim) == (other.dtype.kind, other.ndim) and all(
        size == other_size for size, other_size, dim in axes if isinstance(dim, int)
    )


def _any_counterpart(files: list[list[str]], samples: list[list[str]], name: str) -> bool:
    """Return whether any of `files` matches a sample by name, as target_3 matches image_3.

    Each path is given as a list of words. A path with numbers matches a sample with the same
    numbers. Any other matches if all its words come from `name` or from the samples' paths.
    """

    def numbers(words: list[str]) -> tuple[int, ...]:
        return tuple(int(word) for word in words if word.isdecimal())

    known_numbers, known_words = set(map(numbers, samples)), set(_words(name)).union(*samples)
    return any(
        numbers(words) in known_numbers if numbers(words) else known_words.issuperset(words)
        for words in files
    )
