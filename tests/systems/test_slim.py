"""The slim distribution, as it is installed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from onnxprof._version import __version__
from tests.systems.readme import ROOT, TOOLS, succeeding, try_readme, write_program

UV = [Path(sys.executable).with_name("uv"), "--quiet", "--system-certs"]
SLIM = ROOT / "packaging/slim"


def environment(folder, *packages):
    succeeding(*UV, "venv", "--python", sys.executable, folder)
    succeeding(*UV, "pip", "install", "--python", folder, *packages)
    return folder


def files(folder):
    return {x: x.stat().st_size for x in folder.rglob("*") if x.is_file() and x.suffix != ".pyc"}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """It is built from the sdist, so that is tested too."""
    succeeding(*UV, "build", "--out-dir", folder := tmp_path_factory.mktemp("dist"), SLIM)
    return folder / f"onnxprof_slim-{__version__}-py3-none-any.whl"


def test_both_distributions_ask_for_the_same_versions():
    full, slim = (
        tomllib.loads((x / "pyproject.toml").read_text())["project"] for x in (ROOT, SLIM)
    )
    optional = slim["optional-dependencies"]
    for shared in ("timm", "transformers"):
        assert optional.pop(shared)[1:] == full["optional-dependencies"][shared]
    extras = [name for names in optional.values() for name in names]
    only_full = {x.partition(";")[0] for x in full["dependencies"]} ^ {
        *slim["dependencies"],
        *extras,
    }
    assert {re.match(r"[\w-]+", requirement)[0] for requirement in only_full} == {
        "cupti-python",
        "onnxruntime-gpu",
    }


@pytest.mark.parametrize("platform", ["aarch64-pc-windows-msvc", "x86_64-apple-darwin"])
def test_the_full_install_resolves_where_pytorch_has_no_builds(platform):
    options = ["--only-binary", ":all:", "--python-version", "3.12", "--python-platform", platform]
    assert "\nonnxruntime==" in succeeding(
        UV[0], "pip", "compile", "--system-certs", *options, ROOT / "pyproject.toml"
    )


@pytest.mark.slow
def test_it_tunes_a_program_in_another_environment_and_leaves_that_unchanged(wheel, tmp_path):
    tool = environment(tmp_path / "tool", f"{wheel}[cpu]")
    theirs = environment(tmp_path / "theirs", "onnxruntime==1.20.1")
    before, path = files(theirs), f"{theirs}/bin:{tool}/bin:{os.environ['PATH']}"
    assert sum(files(tool).values()) < 450e6
    env = os.environ | {"PATH": path, "VIRTUAL_ENV": str(theirs)}
    profile = try_readme(tmp_path, lambda line: succeeding("sh", "-c", line, env=env))
    assert (
        f"has onnxruntime 1.20.1. To measure that, add --python {theirs}/bin/python"
        in profile["notes"][0]
    )
    assert '"runtime":"1.20.1"' in Path("faster/profile.json").read_text()
    assert files(theirs) == before and list(Path("faster/best-models").rglob("best.onnx"))


@pytest.mark.slow
def test_from_a_git_url_it_replaces_no_runtime_and_names_what_is_missing(tmp_path):
    for name in ("onnxprof", "packaging"):
        shutil.copytree(ROOT / name, tmp_path / "repo" / name)
    git = [
        "git",
        "-C",
        tmp_path / "repo",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@localhost",
    ]
    for words in ("init", "add .", "commit -m source"):
        succeeding(*git, *words.split())
    url = f"onnxprof-slim @ git+file://{tmp_path}/repo#subdirectory=packaging/slim"
    theirs = environment(tmp_path / "theirs", "onnxruntime==1.20.1")
    before = files(theirs)
    succeeding(*UV, "pip", "install", "--python", theirs, url)
    assert before.items() <= files(theirs).items()
    write_program(tmp_path)
    assert "onnxruntime 1.20.1" in succeeding(theirs / "bin/onnxprof", "model.onnx", "--runs", 2)
    succeeding(*UV, "pip", "uninstall", "--python", theirs, "onnxruntime")
    for model, extra in (("resnet18", "torch"), ("hf://owner/name", "hub"), ("model.onnx", "cpu")):
        python = ["--python", sys.executable] if extra != "cpu" else []
        done = subprocess.run(
            [theirs / "bin/onnxprof", model, *python], capture_output=True, text=True
        )
        fix = shlex.split(done.stderr.partition("To add it, run: ")[2])
        assert (done.returncode, fix[-1:]) == (2, [f"onnxprof-slim[{extra}]"]), done.stderr
    succeeding(*fix, env=os.environ | TOOLS | {"UV_SYSTEM_CERTS": "1"})
    succeeding(theirs / "bin/onnxprof", "model.onnx", "--runs", 2)
