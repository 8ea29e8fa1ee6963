"""What `tune -- COMMAND` may do to a program's data."""

import os
import pty
import re
import socket
import sqlite3
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import onnxprof
from onnxprof.bench.statistics import Estimate
from onnxprof.cli import main
from onnxprof.commands import tune_program
from onnxprof.results.tune import Outcome
from onnxprof.tuner import model as tuner
from onnxprof.tuner import search
from onnxprof.tuner.program import validation
from onnxprof.tuner.program.models import search_each
from onnxprof.tuner.verdicts import TrialOutcome
from tests import graphs
from tests.commands.test_tune_program import INT8, app, runs, statuses
from tests.running import COMMAND, text_of
from tests.runtime.programs import program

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
    result = onnxprof.tune(command=words, **INT8)
    assert left() == usual and 0 < len(usual) < 24 and runs() == 2
    assert result.best and result.program["checked_by"][0] == "replayed calls"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("open('once', 'x'); answers()", "it failed with status 1"),
        ("os.path.exists('y.npy') or np.save('y.npy', answers())", "it made 0 calls"),
        (f"QUEUE = True{WORKER}", "it gave its models other inputs"),
        (f"QUEUE = False{WORKER}", "it changed the number of rows in a database"),
        ("answers(); os.remove('photos/' + os.listdir('photos')[0])", "it removed 1 more file"),
    ],
    ids=["fails", "caches", "queue", "database", "removes"],
)
def test_a_program_that_does_other_work_is_not_run_a_third_time(code, said):
    photos()
    assert said in text_of(onnxprof.tune(command=app(code), rerun=True, **INT8))
    assert runs() == 2


def test_without_its_check_a_lossy_winner_is_not_handed_over():
    result = onnxprof.tune(command=app(f"QUEUE = True{WORKER}"), check="true", **INT8)
    assert statuses(result)["int8_smoothed"] == "not proven" and result.best is None
    assert sqlite3.connect("jobs.db").execute("select count(*) from done").fetchone() == (16,)


# With int8 its answer moves, and it then does what ACTION says.
SENSITIVE = """
answer = answers().sum()
os.path.exists("usual.npy") or np.save("usual.npy", answer)
if answer != np.load("usual.npy"):
    ACTION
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
    result = onnxprof.tune(command=app(SENSITIVE.replace("ACTION", action)), check="true", **INT8)
    assert len(left()) == 24 and Path("photos/3").read_text() == "precious"
    assert result.best is None and "which was prevented" in text_of(result)


def test_a_file_that_native_code_removes_with_the_winners_is_named_and_fails_the_command(capsys):
    photos()
    words = app(SENSITIVE.replace("ACTION", "os.system('rm photos/3')"))
    flags = "--fix int8_smoothed --max-drop 50% --metric values --runs 2 --rerun".split()
    assert main(["tune", *flags, "--", *words]) == 1 and runs() == 3
    assert "removed 1 file (photos/3)" in " ".join(capsys.readouterr().out.split())


def test_an_answer_in_a_files_name_is_compared_and_the_stray_file_is_named():
    code = SENSITIVE.replace("ACTION", "name = 'dog'") + "open(f'{name}.txt', 'w').write('photo')"
    result = onnxprof.tune(
        command=app(f"name = 'cat'{code}"), rerun=True, **INT8 | {"max_drop": 0.3}
    )
    assert result.best is None and "left 1 file (dog.txt)" in text_of(result)


def test_a_resumed_search_does_not_hand_over_a_loss_that_the_check_never_saw():
    with mock.patch.object(tuner, "explore"):
        onnxprof.tune(command=app("answers()"), check="true", out="out", **INT8)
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


def test_an_unproven_winner_of_a_program_can_be_taken_without_running_it(capsys):
    flags = "--fix int8_smoothed --max-drop 1% --metric embedding --runs 2 --out out".split()
    assert main(["tune", *flags, "--", *app("answers()")]) == 0
    assert onnxprof.load("out").best is None
    (command,) = re.findall(r"^  onnxprof (tune .*)$", capsys.readouterr().out, re.MULTILINE)
    before = Path("out/profile.json").read_bytes()
    assert main(["tune", "--resume", "out", "--take", "99"]) == 2
    assert Path("out/profile.json").read_bytes() == before
    assert main(command.split()) == 0 and runs() == 1
    (model,) = onnxprof.load("out").best["models"]
    assert Path("out", model["file"]).is_file() and Path("out/kept-inputs/wide/1.npz").is_file()


def test_a_model_that_changes_during_the_search_gets_no_winner(monkeypatch):
    def search_and_retrain(*arguments, **named):
        search_each(*arguments, **named)
        graphs.save(graphs.mlp(width=256, rows="n"), Path("wide.onnx"))

    monkeypatch.setattr(tune_program, "search_each", search_and_retrain)
    result = onnxprof.tune(command=app("answers()"), **INT8)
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
    def judge(best, candidate, *_):
        cuts = candidate.case.fixes == ("cut_padding",)
        return TrialOutcome(
            Outcome.KEPT if cuts else Outcome.NO_GAIN, ratio=Estimate(0.5, 0.4, 0.6)
        )

    monkeypatch.setattr(search, "judge_trial", judge)
    narrow = {"threads": 1, "opt": "all", "provider": "cpu", "runs": 1}
    result = onnxprof.tune(command=padded(code), **narrow, **options)
    assert statuses(result)["cut_padding"] == status and bool(result.best) == (status == "kept")
    assert not command or ("2.00× as fast" in text_of(result) and command in text_of(result))
