"""What the docs point at exists, and their tables are complete."""

import importlib
import re

import pytest

from omni_head import StageMetrics
from omni_head.telemetry import measures
from tests.cluster import ROOT
from tests.docs.manual import FENCE, PAGES


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page_and_every_measure_is_explained():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
    names = [*StageMetrics.__struct_fields__, *(each.metric for each in measures.OF_A_STAGE)]
    guide = (ROOT / "docs/observability.md").read_text()
    assert [name for name in names if f"`{name}`" not in guide] == []


@pytest.mark.parametrize("package", ["omni_head", "omni_pipeline", "omni_replica"])
def test_the_docs_say_where_each_public_name_is_imported_from(package):
    rows = re.findall(rf"^\| `{package}` \|.*", "".join(map(prose, PAGES)), re.MULTILINE)
    assert [name for name in importlib.import_module(package).__all__ if f"`{name}`" not in str(rows)] == []
