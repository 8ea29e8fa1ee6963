"""The comparison of the files that a program writes."""

import pickle
import sqlite3
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onnxprof.tuner.program.effects import Effects
from onnxprof.tuner.program.written_files import file_differences, read_files

SCORES = np.random.default_rng(0).random((20, 30)) + 1


def database(path, scores):
    path.unlink(missing_ok=True)
    with sqlite3.connect(path) as connection:
        connection.execute("create table scores (value)")
        connection.executemany("insert into scores values (?)", scores[:, :1].tolist())


def sound(path, scores):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes((scores * 9000).astype("<i2").tobytes())


WRITERS = {
    "a.csv": lambda path, scores: np.savetxt(path, scores, "%.6f", ","),
    "a.npy": np.save,
    "a.npz": lambda path, scores: np.savez(path, scores=scores, labels=scores.argmax(1)),
    "a.png": lambda path, scores: Image.fromarray((scores * 80).astype("u1")).save(path),
    "a.wav": sound,
    "a.db": database,
}


def written(name, write, scores=SCORES, start=0):
    write(path := Path(name), scores)
    return read_files(Effects({path: start}, databases=[path] * name.endswith(".db")))


@pytest.mark.parametrize("name", WRITERS)
def test_rounding_changes_no_file_and_a_wrong_row_does(name):
    wrong = SCORES.copy()
    wrong[3] += 0.9
    usual, rounded, broken = (
        written(name, WRITERS[name], scores) for scores in (SCORES, SCORES * (1 + 1e-6), wrong)
    )
    ((same,), _), ((other,), _) = (
        file_differences([usual] * 2, x, 1e-3) for x in (rounded, broken)
    )
    assert same.changed == 0 and same.moved < 1e-3 and same.has_answers
    assert other.changed == 1


def test_a_file_of_an_unknown_format_must_stay_the_same_unless_it_never_does():
    def save(path, scores):
        path.write_bytes(pickle.dumps(scores))

    first, second = (written("a.pkl", save, scores) for scores in (SCORES, 2 * SCORES))
    assert file_differences([first, first], second, 1e-3)[0][0].changed == 1
    assert file_differences([first, second], first, 1e-3) == ([], 1)


def test_files_with_a_name_for_each_run_are_paired_and_a_missing_one_has_changed():
    runs = [written(f"run{number}.npy", np.save) for number in range(3)]
    assert file_differences(runs[:2], runs[2], 1e-3)[0][0].changed == 0
    assert file_differences(runs[:2], [], 1e-3)[0][0].changed == 20


def test_of_a_file_that_is_appended_to_only_the_new_part_counts():
    (file,) = written("a.log", lambda path, _: path.write_text("old\nnew\n"), start=4)
    assert file.text == "new\n"
