"""The README's commands in this system's own shell. The workflow names this file."""

import os
import subprocess

from tests.systems.readme import TOOLS, try_readme


def test_the_readmes_commands_work_in_the_shell(tmp_path):
    def shell(line):
        return subprocess.check_output(
            line, shell=True, cwd=tmp_path, env=os.environ | TOOLS, text=True
        )

    (measurement,) = try_readme(tmp_path, shell)["measurements"]
    assert measurement["kernels"][0]["layers"] == ["pool"]
