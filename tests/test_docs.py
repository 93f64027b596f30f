"""Every Python block in the manual is a whole script, and a `text` block after it is its output.

A first line such as `# python -m tracefilter example.py` says how it is run.
"""

import doctest
import re

import pytest
from support import ROOT, run_python, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples():
    for page in PAGES:
        blocks = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
        for number, (language, source) in enumerate(blocks):
            if language == "python":
                following = dict(blocks[number + 1 : number + 2])
                marks = [pytest.mark.unsampled] if page.stem == "README" else []
                name = f"{page.stem}-{number}"
                yield pytest.param(source, following.get("text"), id=name, marks=marks)


def run_example(folder, source):
    if command := re.match(r"# python (.*)", source):
        (folder / "example.py").write_text(source)
        return run_python(*command[1].split(), cwd=folder)
    return run_script(folder, source, name="example.py")


@pytest.mark.parametrize(("source", "output"), list(examples()))
def test_example(tmp_path, source, output):
    """It prints what the page shows (`...` stands for any text), and fails only if that says so."""
    result = run_example(tmp_path, source)
    printed = result.stdout + result.stderr
    if output is not None:
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(output, printed, flags), printed
    shows_an_error = output is not None and "Traceback (most recent call last):" in output
    is_uncaught = shows_an_error and "print_exception(" not in source
    assert result.returncode == (1 if is_uncaught else 0), printed


def anchors(page):
    """The anchors that GitHub gives the headings of a page."""
    prose = re.sub(r"(?ms)^```.*?^```$", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.unsampled
@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    """Relative links name files and headings that exist."""
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
