"""Every Python block in the README and the manual runs, in page order, in one directory."""

import re
import sys
import textwrap
import types
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
CODE_BLOCK = re.compile(r"^( *)```python\b.*?\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def extract_code(page):
    """Return the code of `page` at its original line numbers, so that tracebacks match the page."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in CODE_BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(2)) - code.count("\n"))
        code += textwrap.dedent(block[2])
    return code


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if extract_code(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
@pytest.mark.usefixtures("short_training")
def test_examples_run_without_error(page, tmp_path, monkeypatch):
    code = extract_code(page)
    if "torch" in code:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")  # Dataclasses and pickle look up a class's module.
    monkeypatch.setitem(sys.modules, module.__name__, module)
    plt.switch_backend("agg")
    try:
        exec(compile(code, page, "exec"), vars(module))
    finally:
        plt.close("all")
