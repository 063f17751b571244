import re
from pathlib import Path

import pytest

from cudadoc.notebook.options import CudaDoc

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb"), ROOT / "tests/simcuda/README.md"]


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_manual_gives_each_option_with_its_default():
    rows = re.findall(
        r"^\| `(\w+)` \| `(.+?)` \|", (ROOT / "docs/options.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    assert {name: eval(default) for name, default in rows} == {
        name: getattr(CudaDoc(), name) for name in CudaDoc.class_trait_names(config=True)
    }
