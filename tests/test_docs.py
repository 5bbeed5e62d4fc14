"""The manual is complete. tests/examples runs its examples and the notebooks."""

import re

import pytest

from docs import make_api
from tests.examples.sources import EXAMPLES, NOTEBOOKS, PAGES, ROOT


def test_examples_cover_every_page_and_notebook():
    tests = "".join(path.read_text("utf-8") for path in ROOT.glob("tests/examples/test_*.py"))
    assert set(re.findall(r'run_page\("(.*?)"\)', tests)) == set(EXAMPLES)
    assert set(re.findall(r'run_notebook\("(.*?)"\)', tests)) == set(NOTEBOOKS)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", PAGES[page], re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_have_targets():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", text):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), f"{page.name} links to {target}"
            assert not anchor or anchor in list_anchors(path), (
                f"{page.name} links to {target}#{anchor}"
            )


def test_api_page_matches_docstrings():
    assert PAGES[make_api.PAGE] == make_api.create_page(), "Run python docs/make_api.py"


def test_api_page_has_every_listed_owner():
    headings = re.findall(r"^###? (.*)", make_api.create_page(), re.M)
    assert make_api.PUBLIC_MEMBERS.keys() <= set(headings)


@pytest.mark.parametrize(
    ("section", "expected"),
    [
        (
            "Args:\n    x, y: Two\n        lines.\n    **options: More.",
            "*Args:*\n\n- `x, y`: Two\n  lines.\n- `**options`: More.",
        ),
        (
            "Returns:\n    A Dataset: its\n    sd: in mV.\n\n    More.",
            "*Returns:* A Dataset: its\nsd: in mV.\n\nMore.",
        ),
        (
            "Returns:\n    mean: Over (row,).\n    sd:\n        In mV.",
            "*Returns:*\n\n- `mean`: Over (row,).\n- `sd`: In mV.",
        ),
        ("Returns:\n    - `mean`\n    - `sd`", "*Returns:*\n\n- `mean`\n- `sd`"),
        (
            "Returns:\n    A fit.\n\nRaises:\n    BayesCardioError: If `x`\n        is empty.",
            "*Returns:* A fit.\n\n*Raises:*\n\n- `BayesCardioError`: If `x`\n  is empty.",
        ),
        ("Example:\n    >>> f()\n    1", "*Example:*\n\n```pycon\n>>> f()\n1\n```"),
    ],
)
def test_format_docstring_converts_sections(section, expected):
    formatted = make_api.format_docstring("bc.f", f"Summary.\n\n{section}\n\nEnd.")
    assert formatted == f"Summary.\n\n{expected}\n\nEnd."


@pytest.mark.parametrize("docstring", [None, "Point(x: float)"])
def test_format_docstring_rejects_missing_docstring(docstring):
    with pytest.raises(ValueError, match=r"bc\.Point"):
        make_api.format_docstring("bc.Point", docstring)
