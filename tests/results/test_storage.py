import json
import re

import msgspec
import pytest

import onnxprof
from onnxprof.errors import InputError
from onnxprof.results.recording import FORMAT_VERSION, AnyRecording
from onnxprof.results.storage import encode, read_recording
from tests.running import FIXTURES

SAVED = sorted(FIXTURES.glob("format-*/*.json"))
every_saved_result = pytest.mark.parametrize(
    "path", SAVED, ids=lambda path: f"{path.parent.name}-{path.stem}"
)


def holds(whole, part):
    """Return whether `whole` has every field of `part`, with the same value, at any depth."""
    if isinstance(part, dict):
        # Nothing ever read tune_flags.
        fields = part.keys() - {"tune_flags"}
        return all(key in whole and holds(whole[key], part[key]) for key in fields)
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def as_version_3(document):
    """Undo a migration, which shows that it lost nothing."""
    empty = {"each_host": False, "pairs": [], "paired": True, "max_error": None, "fail_above": None}
    document = empty | dict.fromkeys(["search", "program", "proof"]) | {"searches": []} | document
    if "request" in document:
        document["search"] = document["request"] | document["result"]
        document["search"]["attempts"] = document["log"]
    for trial in document.get("log", []) + (document["proof"] or {}).get("trials", []):
        trial["fix"] = trial["change"]["name"]
        trial.setdefault("layers", [])
    searches = list(map(as_version_3, document["searches"]))
    return document | {"format_version": 3, "searches": searches}


def as_version_1(document):
    for measurement in document["measurements"]:
        case = measurement["case"]
        case["variant"] = " ".join(case[key] for key in ("side", "phase", "pass_") if key in case)
    return document | {"format_version": 1}


def as_version_2(document):
    """Turn the notes that stand for version 2's witnesses back into them."""
    names = {"the printed output": "output", "--check": "check", "a failed run": "failure"}
    pattern = "A run with deliberately wrong outputs of (.*) was noticed by (.*)."
    found = {note: re.fullmatch(pattern, note) for note in document["notes"]}
    if document["proof"]:
        document["proof"]["witnesses"] = {
            match[1]: [names[x] for x in match[2].split(" and ") if x != "nothing"]
            for match in filter(None, found.values())
        }
    notes = [note for note, match in found.items() if not match]
    searches = list(map(as_version_2, document["searches"]))
    return document | {"format_version": 2, "notes": notes, "searches": searches}


def test_a_recorded_measurement_cannot_be_changed():
    measurement = read_recording(SAVED[0]).measurements[0]
    parts = {"reason": measurement, "round": measurement.turns[0], "name": measurement.kernels[0]}
    for field, part in parts.items():
        with pytest.raises(AttributeError, match="immutable"):
            setattr(part, field, "")


def test_every_format_version_has_fixtures_of_every_kind():
    # The version that each kind first had.
    kinds = {"compare": 1, "ops": 1, "profile": 1, "run": 2, "tune": 1, "tune_program": 2}
    versions = range(1, FORMAT_VERSION + 1)
    expected = [f"format-{v}/{kind}" for v in versions for kind in kinds if v >= kinds[kind]]
    assert {f"{path.parent.name}/{path.stem}" for path in SAVED} >= set(expected)


@every_saved_result
def test_a_saved_result_opens_whole(path):
    saved, opened = json.loads(path.read_text()), json.loads(encode(read_recording(path)))
    for version, undo in ((3, as_version_3), (2, as_version_2), (1, as_version_1)):
        opened = undo(opened) if saved["format_version"] <= version else opened
    assert holds(opened, saved)


@pytest.mark.e2e
@every_saved_result
def test_every_view_of_a_saved_result_is_rebuilt(path, tmp_path):
    result = onnxprof.load(path)
    assert result.cases["latency_ms"].max() > 0 or set(result.cases["status"]) == {"overloaded"}
    assert result.save(tmp_path / "out").read_text().lstrip().startswith("<!doctype html>")


def saved_fields():
    """A line for each kind of record, with the names that its fields have in the file."""
    records = msgspec.json.schema(AnyRecording)["$defs"]
    return [
        f"{k}: {' '.join(sorted(v['properties']))}" for k, v in records.items() if "properties" in v
    ]


def test_no_saved_field_is_renamed_or_removed():
    """Some are only written in rare cases, which no fixture has. Add a new field to the list."""
    listed = (FIXTURES / f"format-{FORMAT_VERSION}/fields.txt").read_text().splitlines()
    assert sorted(saved_fields()) == listed


def edited(change):
    document = json.loads((FIXTURES / "format-1/profile.json").read_text())
    change(document)
    return json.dumps(document)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: edited(lambda d: d.update(format_version=99)), "Upgrade onnxprof"),
        (lambda: edited(lambda d: None)[:900], "damaged"),
        (lambda: edited(lambda d: d.update(measurements=[3])), "damaged"),
        (lambda: "", "damaged"),
        (lambda: edited(lambda d: d.update(kind="compare", pairs=[[0, 50]])), "does not hold"),
        (lambda: edited(lambda d: d["measurements"][0]["probes"].pop()), "number of turns"),
        (lambda: '{"format_version":1,"x":' + "[" * 100_000, "damaged"),
    ],
)
def test_a_bad_file_gets_its_cause(make, message, tmp_path):
    (tmp_path / "profile.json").write_text(make())
    with pytest.raises(InputError, match=message):
        onnxprof.load(tmp_path)
