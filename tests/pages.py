"""Runs the commands and the code in the README and the guides, as they are written."""

import os
import re
import textwrap

from tests.systems.readme import ROOT, TOOLS, succeeding

# These set up an environment, which takes minutes. Only tests that are marked slow run them.
INSTALLS = ("make ", "uv tool install", "python3 -m venv")
# A step of a GitHub workflow.
RUN = r"run: (onnxprof .*)"


def steps(page):
    """Return the page's shell lines. A block of Python becomes one that runs it."""
    text = (ROOT / page).read_text(encoding="utf-8")
    lines = []
    for language, block in re.findall(r"```(sh|python|yaml)\n(.*?)```", text, re.DOTALL):
        block = textwrap.dedent(block.rstrip())
        if language == "python":
            lines.append(f"python - <<'END'\n{block}\nEND")
        else:
            lines += block.splitlines() if language == "sh" else re.findall(RUN, block)
    return lines


def installed(page):
    """Return the steps for a reader who has onnxprof installed already."""
    return [line for line in steps(page) if not line.startswith(INSTALLS)]


def follow(lines, **variables):
    """Run the lines in one shell, which stops at the first failure, and return their output."""
    github = {"GITHUB_SHA": "0f", "GITHUB_STEP_SUMMARY": "summary.md"}
    env = os.environ | TOOLS | github | variables
    return " ".join(succeeding("bash", "-ec", "\n".join(lines), env=env).split())
