"""Readers that leave, narrow terminals, and a folder that is in use."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxprof.cli import main
from onnxprof.report.folder import Folder
from onnxprof.report.summary import Summary, Table
from onnxprof.report.terminal import plain_text
from tests.running import COMMAND, FIXTURES, command, recorded, timed

pytestmark = pytest.mark.usefixtures("no_report")
SAVED = FIXTURES / "format-1/profile.json"


def saved_pair(factor, noise=(1, 1.2, 0.9, 1.1, 0.8, 1.0, 1.3)):
    for name, scale in (("a", 1), ("b", factor)):
        recorded(timed([10 * scale * share for share in noise * 6])).save(name)
    return ["compare", "a", "b", "--fail-above", "5%", "--out", "out"]


@pytest.mark.e2e
@pytest.mark.parametrize("ending", ["2>&1 | true", ">&- 2>&-"])
def test_a_reader_that_leaves_changes_neither_the_result_nor_the_status(ending):
    line = f'set -o pipefail; "$@" {ending}'
    assert subprocess.run(["bash", "-c", line, "-", *COMMAND, *saved_pair(3)]).returncode == 3
    assert "</html>" in Path("out/report.html").read_text()


def test_saved_results_trip_the_limit_or_say_that_they_could_not(capsys):
    assert main(saved_pair(1.25)) == 3
    assert main(saved_pair(1.1)) == 0
    assert re.search(r"to detect B taking less than 1\.1\d times", capsys.readouterr().err)


@pytest.mark.e2e
def test_output_need_not_be_unicode():
    done = command("report", SAVED, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and re.search(r"\d-\d", done.stdout) and "\\u" not in done.stdout


@given(
    st.integers(30, 100),
    st.lists(st.integers(0, 10**8), min_size=1, max_size=12),
    st.text("ab ", max_size=90),
)
def test_no_number_is_cropped_or_broken(width, numbers, name):
    cells = [f"{number:,}.5" for number in numbers]
    table = Table("t", ["<case", *["a long heading"] * len(cells), "<why"], [[name, *cells, name]])
    text = plain_text(Summary("", "", overview=[table]), width)
    assert re.findall(r"[\d,.]+", text) == cells and max(map(len, text.splitlines())) <= width


def test_a_folder_takes_one_run_at_a_time(capsys):
    first = Folder(Path("new/out"), "")
    assert main(["report", str(SAVED), "--out", "new/out"]) == 2
    assert "Another run is saving to new/out" in capsys.readouterr().err
    first.release()
    assert not Path("new").exists()
    assert main(["report", str(SAVED), "--out", "new/out"]) == 0
    assert not list(Path("new/out").glob(".*"))
