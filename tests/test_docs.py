"""The docs stay true to the source."""

import re
import runpy
from pathlib import Path

from onnxprof.profiler.findings import DIAGNOSTICS
from onnxprof.tuner.fixes import FIXES

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8") for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
}


def test_the_reference_pages_are_current():
    written = runpy.run_path(str(ROOT / "docs/write_reference.py"))["pages"]()
    assert len(written) == 2
    assert [page.name for page, text in written.items() if PAGES[page] != text] == [], (
        "Run make docs"
    )


def test_every_fix_and_diagnostic_is_documented():
    text = "".join(PAGES[ROOT / f"docs/{name}.md"] for name in ("passes", "diagnostics", "causes"))
    assert [key for key in (*FIXES, *DIAGNOSTICS) if f"`{key}`" not in text] == []


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", text):
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
                broken.append((page.name, file, anchor))
    assert broken == []


def test_the_architecture_page_names_real_files():
    paths = re.findall(r"`([a-z_]+/[\w/.]*)`", PAGES[ROOT / "docs/architecture.md"])
    paths = [path for path in paths if "NAME" not in path and "format-N" not in path]
    assert len(paths) > 20
    assert [
        x for x in paths if not any((top / x).exists() for top in (ROOT, ROOT / "onnxprof"))
    ] == []
