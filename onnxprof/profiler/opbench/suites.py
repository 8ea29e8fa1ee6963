"""The built-in suites, and tables of convolution shapes in their format.

In `conv_shapes.csv`, conv-resnet50 is from MegEngine's CUDA benchmarks, and the other suites are
from TensorFlow's Eigen benchmarks.
"""

import csv
import re
from difflib import get_close_matches
from pathlib import Path

from onnxprof.errors import InputError, choices
from onnxprof.profiler.opbench.shapes import Addition, Convolution, Entry, Sizes

MAX_TABLE_BYTES = 1_000_000
REQUIRED = ("in_channels", "out_channels", "size", "kernel")
DEFAULTS = {"suite": "", "name": "", "batch": "1"}
DEFAULTS |= {"stride": "1", "pad": "0", "dilation": "1", "groups": "1"}
ORIGINS = {
    "conv-resnet50": "ResNet-50's convolutions, from MegEngine's CUDA benchmarks",
    "conv-inception": "Inception's convolutions, from TensorFlow's Eigen benchmarks",
    "conv-convnet": "Large kernels and batches, from TensorFlow's Eigen benchmarks",
    "conv-3d": "3-D convolutions, from TensorFlow's Eigen benchmarks",
    "conv-variants": "Dilated, grouped, depthwise and 1x1 convolutions",
    "add-quantized": "Adding two 1x256x256x256 tensors as fp32, uint8, int8 and int32",
}


def built_in() -> dict[str, list[Entry]]:
    entries = [e for path in Path(__file__).parent.glob("*.csv") for e in read_table(path)]
    entries.append(Entry("add-quantized", "256x256x256", Addition(1, (256, 256, 256))))
    return {suite: [entry for entry in entries if entry.suite == suite] for suite in ORIGINS}


def find(target: str) -> list[Entry]:
    """Return the shapes to benchmark for a built-in suite's name or a CSV file's path.

    Return [] for any other `target`, which may then be a model.
    """
    path, name = Path(target), target.lower().replace("_", "-")
    if path.suffix.lower() in (".csv", ".tsv", ".txt"):
        return read_table(path)
    if not path.suffix and name.startswith(("conv-", "add-")) and name not in ORIGINS:
        raise InputError(f"{target} is not a suite. {choices(name, ORIGINS)}")
    return built_in().get(name, [])


def _heading(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().lower())


def read_table(path: Path) -> list[Entry]:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is over the limit of 1 MB for a table of shapes.")
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        start, separator, header = _find_header(path, lines)
        reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
        rows = [(start + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path} is not a UTF-8 CSV file. Save it as CSV UTF-8.") from error
    entries: dict[tuple[str, str], Entry] = {}
    for number, cells in rows:
        if not any(cells) or cells[0].startswith("#") or list(map(_heading, cells)) == header:
            continue
        try:
            if any(cells[len(header) :]) or len(cells) < len(header) - (not header[-1]):
                raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
            row = DEFAULTS | {key: cell for key, cell in zip(header, cells, strict=False) if cell}
            name = row["name"] or f"shape{len(entries) + 1}"
            entry = Entry(row["suite"] or path.stem, name, _shape(row))
            if entries.setdefault((entry.suite, entry.name), entry) is not entry:
                raise ValueError(f"the name {entry.name} is already used")
        except ValueError as error:
            message = f"{path}, line {number}: {error}. Correct or remove that row."
            raise InputError(message) from error
    if not entries:
        raise InputError(f"{path} has a header but no shapes. Add a row for each convolution.")
    return list(entries.values())


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, the separator that it uses, and its columns."""
    for number, line in enumerate(lines, 1):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            header = list(map(_heading, cells))
            if len(set(header) & set(REQUIRED)) < 2:
                continue
            if twice := [column for column in filter(None, header) if header.count(column) > 1]:
                raise InputError(f"{path}, line {number}: {twice[0]} is there twice. Remove one.")
            if missing := [column for column in REQUIRED if column not in header]:
                raise InputError(f"{path}, line {number}: the header lacks {', '.join(missing)}.")
            return number, separator, header
    raise InputError(f"{path} has no header. It needs the columns {', '.join(REQUIRED)}.")


def _sizes(row: dict[str, str], column: str, count: int | None, least: int = 1) -> Sizes:
    """Parse a cell of whole numbers joined by x. One number stands for every axis."""
    parts = re.split(r"\s*[x×*]\s*", row.get(column, "").lower())
    if not all(re.fullmatch(r"[0-9]{1,9}([.,]00?)?", part) for part in parts):
        cell = row.get(column) or "empty"
        raise ValueError(f"{column} is {cell}, which is not a whole number or a size")
    sizes = tuple(int(re.split("[.,]", part)[0]) for part in parts)
    if min(sizes) < least or (count and len(sizes) not in (1, count)):
        wanted = "one number" + (f" or {count}" if count and count > 1 else "")
        raise ValueError(f"{column} is {row[column]}, and must be {wanted}, of at least {least}")
    return sizes * (count or 1) if len(sizes) == 1 else sizes


def _shape(row: dict[str, str]) -> Convolution:
    known = [*REQUIRED, *DEFAULTS]
    for column, cell in row.items():
        # Remarks are harmless, but a misspelt column would silently leave its default in force.
        if column not in known and (cell[:1].isdigit() or get_close_matches(column, known)):
            hint = choices(column, known).rstrip(".")
            raise ValueError(f"{cell} is in the unknown column {column}. {hint}")
    size = _sizes(row, "size", None)
    if len(size) not in (2, 3):
        raise ValueError(f"size is {row['size']}, and needs two or three axes, as in 56x56")
    batch, in_channels, out_channels, groups = (
        _sizes(row, column, 1)[0] for column in ("batch", "in_channels", "out_channels", "groups")
    )
    kernel, stride, dilation = (_sizes(row, c, len(size)) for c in ("kernel", "stride", "dilation"))
    pads = _sizes(row, "pad", len(size), least=0) * 2
    geometry = size, kernel, stride, pads, dilation
    shape = Convolution(batch, in_channels, out_channels, *geometry, groups)
    if in_channels % groups or out_channels % groups:
        raise ValueError(f"{groups} groups do not divide both channel counts")
    if min(shape.slack) < 0:
        raise ValueError("the kernel is larger than the padded input")
    return shape
