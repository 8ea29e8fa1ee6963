"""A program cannot tell whether best.py or Python started it."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from onnxprof.tuner.program.export import HEADING, best_module, launch_line
from tests.running import wait_for
from tests.tuner.test_swap import ran, saved_winner

DESCRIBING = """
import atexit, pickle, sys
class State:
    pass
def save():
    with open("state", "wb") as file:
        pickle.dump(State(), file)
atexit.register(save)
print(sys.argv, sys.path, sys.flags, sys.warnoptions, sys.stdout.write_through, input())
print(__name__, globals().get("__file__"), __package__, __spec__ and __spec__.name)
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The folder for temporary files."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def best():
    for name in ("src/app.py", "pkg/__main__.py", "out/best.py"):
        Path(name).parent.mkdir()
        Path(name).write_text(DESCRIBING)
    Path("out/best.py").write_text(best_module(HEADING, [], (), Path("out")))
    return "out/best.py"


def outcome(*words):
    Path("state").unlink(missing_ok=True)
    done = subprocess.run([sys.executable, *words], input="typed", capture_output=True, text=True)
    state = Path("state").read_bytes() if Path("state").exists() else None
    return done.returncode, done.stdout, done.stderr, state


@pytest.mark.parametrize("flags", ["", "-uW ignore", "-P", "-I", "-E", "-S"])
@pytest.mark.parametrize("target", ["src/app.py a -b", "-m pkg a", "pkg"])
def test_a_program_sees_what_python_would_give_it(best, flags, target):
    expected = outcome(*flags.split(), *target.split())
    found = outcome(*flags.split(), best, *target.split())
    if "No module named" in expected[2]:
        assert found[0] == expected[0] and "No module named pkg" in found[2]
    else:
        assert found == expected and found[0] == 7 and found[3].endswith(pickle.STOP)


@pytest.mark.parametrize("words", [["-um", "pkg"], ["-Empkg"], ["-Ic", DESCRIBING, "a"]])
def test_pythons_flags_can_follow_best_py_too(best, words):
    assert outcome(best, *words) == outcome(best, "--", sys.executable, *words) == outcome(*words)


def test_a_safe_path_from_the_environment_is_kept(best, monkeypatch):
    monkeypatch.setenv("PYTHONSAFEPATH", "1")
    assert outcome(best, "src/app.py") == outcome("src/app.py")


@pytest.mark.e2e
@pytest.mark.parametrize(
    "words",
    [["-I", "out/best.py", "app.py"], ["out/best.py", "--", sys.executable, "-E", "app.py"]],
)
def test_a_python_that_ignores_pythonpath_gets_the_winners_too(words):
    saved_winner("print(which(opened()))")
    assert ran(*words) == (["winner"], [])


@pytest.mark.e2e
@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT", "SIGKILL"])
@pytest.mark.parametrize("way", [[], ["--", sys.executable]])
def test_a_signal_ends_the_program_and_nothing_is_left(best, temporary, name, way):
    # A test that is run in the background inherits some signals as ignored.
    Path("app.py").write_text(
        "import os, signal\n"
        "for number in signal.SIGINT, signal.SIGHUP: signal.signal(number, signal.SIG_DFL)\n"
        "print(os.getpid(), flush=True), input()"
    )
    streams = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, best, *way, "app.py"], **streams) as process:
        assert int(process.stdout.readline()) == process.pid
        process.send_signal(number := getattr(signal, name))
        assert process.wait() == -number
    wait_for(lambda: not list(temporary.iterdir()), "the temporary folder to go", 30)
    assert list(Path("out").iterdir()) == [Path(best)]


def test_a_command_that_cannot_start_gets_a_message_and_a_shells_status(best):
    status, _, errors, _ = outcome(best, "--", "no-such-command")
    assert status == 127 and errors.startswith("best.py: cannot start no-such-command")


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("python app.py -x", "python o/best.py app.py -x"),
        ("env/python3 -u -X dev -m app", "env/python3 -u -X dev o/best.py -m app"),
        ("python -um app", "python -u o/best.py -m app"),
        ("python -uWignore -mapp", "python -u -W ignore o/best.py -m app"),
        ("~/env/python ~/app.py", "~/env/python o/best.py ~/app.py"),
        ("python -uc pass", "python o/best.py -- python -uc pass"),
        ("uv run app.py", "python o/best.py -- uv run app.py"),
    ],
)
def test_the_line_that_runs_a_program_with_its_winners(command, line):
    assert launch_line(command.split(), Path("o/best.py")) == line
