"""Each way to install that the README and the manual give, followed by a first profile."""

import re
import shlex
from pathlib import Path

import pytest

from onnxprof._version import __version__
from tests.pages import INSTALLS, follow, steps
from tests.systems.readme import ROOT, succeeding, write_program

pytestmark = [pytest.mark.extra, pytest.mark.e2e]
FIRST_PROFILE = "onnxprof resnet18 --batch 1 2 8 16"
INSTALLING = (ROOT / "docs/getting-started/installing.md").read_text(encoding="utf-8")
AS_A_TOOL = sorted(set(re.findall(r"`(uv tool install .*?)`", INSTALLING)))


@pytest.fixture
def clone(tmp_path):
    succeeding("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


def check_first_profile(text):
    assert "at batch 16" in text and "Time per operator type" in text
    assert list(Path().glob("**/reports/resnet18-*/report.html"))


def installed_tool(line, clone, command):
    """Install with uv from inside the clone, and run the command in an empty folder outside it."""
    here = Path.cwd()
    places = {"UV_TOOL_DIR": f"{here}/tools", "UV_TOOL_BIN_DIR": f"{here}/bin"}
    lines = [f"(cd {shlex.quote(str(clone))}; {line}\n)", "rm -rf clone", f"bin/{command}"]
    return follow(lines, UV_SYSTEM_CERTS="1", ONNXPROF_MODELS=f"{here}/models", **places)


def test_every_install_line_of_the_readme_is_run():
    lines = [x.partition("#")[0].strip() for x in steps("README.md") if x.startswith(INSTALLS)]
    assert lines[:2] == ["make run", "make test"] and {*lines[2:]} < {*AS_A_TOOL}
    assert (ROOT / ".ci/run").read_text().endswith(" make test\n")


@pytest.mark.slow
def test_make_run_in_a_fresh_clone(clone):
    text = follow([f"cd {shlex.quote(str(clone))}", "make run"])
    assert FIRST_PROFILE in text
    check_first_profile(text)


@pytest.mark.slow
@pytest.mark.parametrize("line", AS_A_TOOL)
def test_from_a_clone_or_a_git_url(line, clone):
    line = line.replace("URL", clone.as_uri())
    if "slim" in line:
        write_program(Path())
        assert "MaxPool" in installed_tool(line, clone, "onnxprof model.onnx --runs 2")
    else:
        check_first_profile(installed_tool(line, clone, FIRST_PROFILE))


@pytest.mark.slow
def test_from_a_built_wheel(clone):
    wheel = f"dist/onnxprof-{__version__}-py3-none-any.whl"
    check_first_profile(
        installed_tool(f"uv build && uv tool install {wheel}", clone, FIRST_PROFILE)
    )
