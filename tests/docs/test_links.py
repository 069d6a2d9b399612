"""Every link, anchor, make target and path of a page that the project mentions exists."""

import re

import pytest

from tests.support import snippets
from tests.support.snippets import PAGES, ROOT


def anchors(path):
    prose = re.sub(r"^```.*?^```$", "", path.read_text(), flags=re.MULTILINE | re.DOTALL)
    titles = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


@pytest.mark.parametrize("page", PAGES)
def test_every_link_and_make_target_exists(page):
    text = PAGES[page].read_text()
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    assert all((PAGES[page].parent / name).exists() for name in re.findall(r'<img src="([^"]+)"', text))
    targets = re.search(r"^\.PHONY:(.+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1].split()
    code = "\n".join([*snippets.commands(page), *re.findall(r"`([^`\n]+)`", text)])
    assert set(re.findall(r"^make (\S+)", code, re.MULTILINE)) <= set(targets)


def test_the_readme_links_to_every_page():
    readme = PAGES["README"].read_text()
    pages = [ROOT / "CONTRIBUTING.md", *ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if f"]({page.relative_to(ROOT)})" not in readme] == []


def test_no_page_hides_another_of_its_name_from_the_tests():
    assert set(ROOT.glob("docs/**/*.md")) <= set(PAGES.values())


def test_the_pages_that_the_code_names_exist():
    files = [path for path in ROOT.glob("[!.]*/**/*") if path.suffix in (".py", ".proto", ".yaml")]
    files = [path for path in files if not path.is_relative_to(ROOT / "build")]  # Stale copies of the packages.
    named = {page for path in files for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
