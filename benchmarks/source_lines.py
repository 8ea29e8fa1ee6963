"""Whether the first finding names the one slow line of each module in `planted/`."""

import re
from pathlib import Path

from harness import check, onnxprof_json, run


def planted():
    files, named = sorted(Path(__file__).with_name("planted").glob("*.py")), 0
    for file in files:
        text = file.read_text()
        shape = re.search(r'SHAPE = "(.+)"', text)[1]
        line = text.partition("# The slow line:")[0].count("\n") + 2
        causes = onnxprof_json(f"{file}:Net", "--shape", f"x={shape}")["causes"]
        found = re.search(r"Source \S*?(\w+\.py:\d+)", causes[0]["text"]) if causes else None
        named += bool(found and found[1] == f"{file.name}:{line}")
        print(f"{file.name}:{line} got {found and found[1]}", flush=True)
    check("the first finding names the line", f"{named} of {len(files)}", named >= 9)


if __name__ == "__main__":
    run([planted])
