"""The docs stay true to the source."""

import ast
import importlib
import re
import runpy
import tomllib
from pathlib import Path

from onnxprof.profiler.findings import DIAGNOSTICS
from onnxprof.results import columns
from onnxprof.tuner.fixes import FIXES

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text(encoding="utf-8")
    for pattern in ("*.md", "docs/**/*.md", "reports/*.md", "notebooks/*.ipynb")
    for path in ROOT.glob(pattern)
}


def test_the_reference_pages_are_current():
    written = runpy.run_path(str(ROOT / "docs/write_reference.py"))["pages"]()
    assert len(written) == 4
    assert [page.name for page, text in written.items() if PAGES[page] != text] == [], (
        "Run make docs"
    )


def test_every_fix_and_diagnostic_is_documented():
    pages = ("reference/passes", "reference/diagnostics", "concepts/fixes")
    text = "".join(PAGES[ROOT / f"docs/{name}.md"] for name in pages)
    assert [key for key in (*FIXES, *DIAGNOSTICS) if f"`{key}`" not in text] == []


def test_every_table_is_described_and_no_description_is_left_over():
    described = tomllib.loads((ROOT / "docs/columns.toml").read_text(encoding="utf-8"))
    tables = {k.lower(): v for k, v in vars(columns).items() if k.isupper() and type(v) is dict}
    del tables["settings"], tables["_of_case"]
    tables["shared"] = {name for table in tables.values() for name in table}
    assert described.keys() == tables.keys()
    assert [x for name in tables for x in described[name] if x not in {*tables[name], "_"}] == []


def test_the_index_lists_every_page():
    index = PAGES[ROOT / "docs/README.md"]
    pages = (path.relative_to(ROOT / "docs").as_posix() for path in ROOT.glob("docs/*/*.md"))
    assert [page for page in pages if f"]({page})" not in index] == []


def test_the_pages_that_the_source_names_exist():
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("onnxprof/**/*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.\w+", source))
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_benchmarks_import_only_names_that_exist():
    """CI does not run the benchmarks, so a renamed function would otherwise break one unnoticed."""
    imports = [
        (node.module, alias.name)
        for path in ROOT.glob("benchmarks/*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("onnxprof.")
        for alias in node.names
    ]
    assert imports
    assert [x for x in imports if not hasattr(importlib.import_module(x[0]), x[1])] == []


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
