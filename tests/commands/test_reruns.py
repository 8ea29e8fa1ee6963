"""What `tune -- COMMAND` may do to a program's data."""

import math
import os
import pty
import re
import socket
import sqlite3
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import onnxprof
from onnxprof.bench.statistics import Estimate
from onnxprof.cli import main
from onnxprof.commands import tune_program
from onnxprof.results.program_validation import Edit, ProgramValidation
from onnxprof.results.tune import Outcome
from onnxprof.runtime.context import Context
from onnxprof.runtime.deadline import Deadline
from onnxprof.tuner import model as tuner
from onnxprof.tuner import search
from onnxprof.tuner.program import models, validation
from onnxprof.tuner.program.export import original_of
from onnxprof.tuner.program.models import search_models
from onnxprof.tuner.program.runner import Runner
from onnxprof.tuner.program.summary import output_sentences
from onnxprof.tuner.program.swap_checks import content_hash
from onnxprof.tuner.program.written_files import read_files
from onnxprof.tuner.verdicts import TrialOutcome
from tests import graphs
from tests.commands.test_tune_program import INT8, app, runs, statuses, try_only
from tests.running import COMMAND, recorded, text_of
from tests.runtime.programs import program
from tests.tuner.test_program_validation import Model

pytestmark = [pytest.mark.e2e, pytest.mark.usefixtures("no_report")]

# It deletes the photos that its model calls junk, so it is safe to run twice.
CLEANER = """
session = opened("wide.onnx")
for name in sorted(os.listdir("photos")):
    if session.run(None, {"x": rows[int(name)]})[0][0, :4].argmax() == 0:
        os.remove(f"photos/{name}")
"""
# Each run takes the next jobs from a queue.
WORKER = """
import sqlite3
session, database = opened("wide.onnx"), sqlite3.connect("jobs.db")
database.execute("create table if not exists done (answer)")
(done,) = database.execute("select count(*) from done").fetchone()
for job in rows[done : done + 8] if QUEUE else rows[:8]:
    answer = int(session.run(None, {"x": job})[0].argmax())
    database.execute("insert into done values (?)", [answer])
database.commit()
"""


@pytest.fixture(autouse=True)
def _every_change_wins():
    won = TrialOutcome(Outcome.KEPT, ratio=Estimate(0.5, 0.4, 0.6))
    with (
        mock.patch.object(search, "judge_trial", return_value=won),
        mock.patch.object(search, "verdict", return_value="faster"),
        mock.patch.object(validation.ProgramValidator, "_has_gained", return_value=True),
        mock.patch.object(models, "LOAD_NOISE_MS", math.inf),
    ):
        yield


def photos():
    Path("photos").mkdir(exist_ok=True)
    for number in range(24):
        Path(f"photos/{number}").touch()
    return lambda: sorted(Path("photos").iterdir())


def test_by_default_a_program_runs_once_and_does_what_it_does_alone():
    words, left = app(CLEANER), photos()
    subprocess.run(words, check=True)
    usual = left()
    photos()
    result = onnxprof.tune(command=words, fix="no_arena", runs=1)
    assert left() == usual and 0 < len(usual) < 24 and runs() == 2
    assert result.best and result.program["checked_by"][0] == "replayed calls"


def validator_for(code, check="", **limits):
    """Record a program, and return a validator for a stand-in winner, which needs no search."""
    (folder := Path("scratch/first").absolute()).mkdir(parents=True)
    runner = Runner(app(code), check, Context(folder.parent), [])
    _, first = runner.record(folder)
    first = replace(first, files=read_files(first.effects))
    original = original_of("wide", Path("wide.onnx"), True, content_hash("wide.onnx"))
    model, found = Model("wide", ["fake.int8"], original), ProgramValidation(check, **limits)
    return validation.ProgramValidator(runner, [model], found, Deadline(), first, [], pairs=1)


def refusal_of(code, **options):
    """Return why a program's winner is refused."""
    validator = validator_for(code, **options)
    validator.repeat()
    validator.validate()
    assert not validator.accepted and validator.runner.ended_unchanged
    status, reason = validator.models[0].refusal
    assert status is Outcome.OVER_LIMIT
    return reason


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("open('once', 'x'); answers()", "it failed with status 1"),
        ("os.path.exists('y.npy') or np.save('y.npy', answers())", "it made 0 calls"),
        (f"QUEUE = False{WORKER}", "it changed the number of rows in a database"),
        ("answers(); os.remove('photos/' + os.listdir('photos')[0])", "it removed 1 more file"),
    ],
    ids=["fails", "caches", "database", "removes"],
)
def test_a_second_run_that_does_other_work_is_noticed(code, said):
    photos()
    with pytest.raises(validation.Unrepeatable, match=said):
        validator_for(code).repeat()


def test_a_program_that_does_other_work_gets_no_third_run_and_no_unchecked_loss():
    result = onnxprof.tune(command=app(f"QUEUE = True{WORKER}"), check="true", **INT8 | {"runs": 1})
    assert "it gave its models other inputs" in text_of(result) and runs() == 2
    assert statuses(result)["int8_smoothed"] == "not proven" and result.best is None
    assert sqlite3.connect("jobs.db").execute("select count(*) from done").fetchone() == (16,)


# The code after this knows whether its session has the winner.
SENSITIVE = """
y = answers(session := opened("wide.onnx"))
swapped = hasattr(session, "_swapped")
"""


@pytest.mark.parametrize(
    "action",
    [
        "os.remove('photos/3')",
        "os.rename('photos/3', 'junk')",
        "open('photos/3', 'w').close()",
        "import shutil; shutil.rmtree('photos', ignore_errors=True)",
    ],
)
def test_a_run_with_the_winners_cannot_destroy_a_file_that_the_program_usually_keeps(action):
    left = photos()
    Path("photos/3").write_text("precious")
    assert "which was prevented" in refusal_of(f"{SENSITIVE}if swapped: {action}", check="true")
    assert len(left()) == 24 and Path("photos/3").read_text() == "precious"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("assert not swapped", "the program failed with status 1"),
        ("np.savetxt('labels.csv', y.argmax(1) + swapped, '%d')", "96 of the 96 lines in the"),
        ("open('dog.txt' if swapped else 'cat.txt', 'w').write('photo')", "files changed"),
    ],
    ids=["failure", "content", "name"],
)
def test_a_winner_that_fails_the_program_or_alters_its_files_is_refused(code, said):
    assert said in refusal_of(SENSITIVE + code, max_drop=0.3)


def test_a_program_that_prints_only_its_progress_validates_nothing():
    code = "answers(); [print(f'read {n}.jpg, {n} of 20') for n in range(20)]"
    validator = validator_for(code, max_drop=0.01)
    validator.repeat()
    validator.validate()
    assert validator.accepted and not validator.sees_all_answers()
    validator.validation.edits = [Edit("wide", "", "", "", [])]
    result = recorded(kind="tune_program", validation=validator.validation)
    assert result.program["checked_by"][0] == "nothing"
    assert "Its output shows no results" in next(output_sentences(result._recording))


def test_files_that_the_winners_lose_or_leave_are_named_and_a_loss_fails_the_command(capsys):
    photos()
    words = app(f"{SENSITIVE}swapped and os.system('rm photos/3; echo photo > dog.txt')")
    assert main(["tune", *"--fix no_arena --runs 1 --rerun --out out --".split(), *words]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert "removed 1 file (photos/3)" in text and "left 1 file (dog.txt)" in text
    assert runs() == 3 and onnxprof.load("out").best is None


def test_a_resumed_search_does_not_accept_a_loss_that_the_check_never_saw():
    with mock.patch.object(tuner, "explore"):
        onnxprof.tune(command=app("answers()"), check="true", out="out", **INT8 | {"runs": 1})
    before, result = runs(), onnxprof.tune(resume="out")
    assert result.best is None and "--check has not passed" in text_of(result) and runs() == before


@pytest.mark.parametrize(("answer", "reruns"), [("", False), ("y", True)])
def test_a_terminal_is_asked_after_the_first_run_and_told_what_that_touched(answer, reruns):
    photos()
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        words = app(f"""
import socket, sqlite3
answers(), socket.create_connection({address}).close(), sqlite3.connect("jobs.db").close()
os.path.exists("photos/3") and os.remove("photos/3")
os.system("echo native > native.txt")
""")
        flags = "--fix no_arena --runs 1 --out out --".split()
        terminal, other_end = pty.openpty()
        with subprocess.Popen(
            ["setsid", "--ctty", *COMMAND, "tune", *flags, *words],
            stdin=other_end,
            stderr=other_end,
            stdout=subprocess.DEVNULL,
            env=os.environ | {"TERM": "dumb"},
        ) as tune:
            os.close(other_end)
            shown = ""
            while "[y/N]" not in shown:
                shown += os.read(terminal, 4096).decode()
            assert runs() == 1
            os.write(terminal, f"{answer}\n".encode())
            with pytest.raises(OSError):
                while os.read(terminal, 4096):
                    pass
        os.close(terminal)
    assert tune.returncode == 0 and (runs() > 1) == reruns
    for effect in (
        "wrote 2 files: runs.txt, native.txt",
        "removed or moved 1 file: photos/3",
        "opened 1 database: jobs.db",
        "connected to 1 address: {}:{}".format(*address),
    ):
        assert effect in shown


def test_an_unvalidated_winner_of_a_program_can_be_taken_without_running_it(capsys):
    flags = "--fix int8_smoothed --max-drop 1% --metric embedding --runs 2 --out out".split()
    assert main(["tune", *flags, "--", *app("answers()")]) == 0
    assert onnxprof.load("out").best is None
    (command,) = re.findall(r"^onnxprof (tune .*)$", capsys.readouterr().out, re.MULTILINE)
    before = Path("out/profile.json").read_bytes()
    assert main(["tune", "--resume", "out", "--take", "99"]) == 2
    assert main(["tune", "--resume", "out", "--max-error", "0"]) == 2
    assert "was started with other options" in capsys.readouterr().err
    assert Path("out/profile.json").read_bytes() == before
    assert main(command.split()) == 0 and runs() == 1
    (model,) = onnxprof.load("out").best["models"]
    assert Path("out", model["file"]).is_file() and Path("out/kept-inputs/wide/1.npz").is_file()


def test_a_model_that_changes_during_the_search_gets_no_winner(monkeypatch):
    def search_and_retrain(*arguments, **named):
        search_models(*arguments, **named)
        graphs.save(graphs.mlp(width=256, rows="n"), Path("wide.onnx"))

    monkeypatch.setattr(tune_program, "search_models", search_and_retrain)
    result = onnxprof.tune(command=app("answers()"), fix="no_arena", runs=1)
    assert result.best is None and "changed while it was being tuned" in text_of(result)


def padded(code):
    """A program whose model has an output for each position, most of which are padding."""
    net = graphs.Net()
    x = net.dense(net.input("x", ["batch", "sequence", 16]), 16, 16)
    mask = net.add("Cast", net.input("attention_mask", ["rows", "positions"], graphs.INT64), to=1)
    net.add("Add", x, net.add("Unsqueeze", mask, net.constant([2])))
    graphs.save(net.model(), Path("tokens.onnx"))
    return program(f"""
session, mask = opened("tokens.onnx"), (np.arange(40) < np.arange(3, 7)[:, None]).astype("i8")
for x in np.random.default_rng(0).standard_normal((8, 4, 40, 16)).astype("f"):
    (y,) = session.run(None, {{"x": x, "attention_mask": mask}})
    {code}
""")


@pytest.mark.parametrize(
    ("code", "options", "status", "command"),
    [
        ("print(y[:, 0].argmax(1))", {}, "not proven", "tune --rerun -- "),
        ("print('done')", {"rerun": True}, "not proven", "tune --check TEST_COMMAND -- "),
        ("print(y[:, 0].argmax(1))", {"rerun": True}, "kept", ""),
        ("print(y[:, -1].argmax(1))", {"rerun": True}, "over the error limit", ""),
    ],
    ids=["once", "silent", "unread", "read"],
)
def test_padded_outputs_change_only_if_the_programs_answers_are_seen_to_hold(
    code, options, status, command, monkeypatch
):
    try_only("cut_padding", monkeypatch)
    narrow = {"threads": 1, "opt": "all", "provider": "cpu", "runs": 1}
    result = onnxprof.tune(command=padded(code), **narrow, **options)
    assert statuses(result)["cut_padding"] == status and bool(result.best) == (status == "kept")
    assert not command or ("2.00× as fast" in text_of(result) and command in text_of(result))
