"""The manual's pages, their Python blocks, and the notebooks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
EXAMPLES = {
    page.name: blocks
    for page, text in PAGES.items()
    if (blocks := re.findall(r"^```python\n(.*?)^```", text, re.S | re.M))
}
NOTEBOOKS = {path.name: path for path in ROOT.glob("notebooks/*.ipynb")}
