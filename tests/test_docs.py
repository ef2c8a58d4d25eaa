import re
import runpy
import shlex
from pathlib import Path

import pytest

import cls_core
from cls_core.config.schema import CONFIG_CLASSES
from cls_core.runtime.errors import Problems
from tests.tiny import ROOT, command
from tune.planning.request import Request
from tune.planning.search_file import SEARCH_KEYS, read_search_file

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(name, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / name).read_text("utf-8"))


def test_the_config_page_is_current_and_complete():
    script = runpy.run_path(str(ROOT / "docs/make_config_page.py"))
    page = script["PAGE"].read_text("utf-8")
    assert page == script["page"](), "run: make docs"
    assert all(f"`{key}`" in page for kind in CONFIG_CLASSES.values() for key in kind().flat() if key != "task")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_keys_exist(page):
    text = page.read_text("utf-8")
    for name, anchor in re.findall(r"\]\(([^)#:]+)#?([^)]*)\)", text):
        assert (page.parent / name).exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    keys = {*SEARCH_KEYS, *(key for kind in CONFIG_CLASSES.values() for key in kind().flat())}
    named = re.findall(r"(?:--set |`)((?:data|model|train|adversarial|search)\.[a-z_.]+)[`=]", text)
    assert set(named) - {"model.safetensors", "train.py", "search.py", "train.src", "train.label"} <= keys


def test_the_example_search_file_is_valid():
    Path("example.yaml").write_text(blocks("search.md", "yaml")[0])
    space = read_search_file(Request("example.yaml"), problems := Problems()).space
    assert not problems.found and len(space.keys) == 7


def test_the_shipping_examples_run(capsys):
    """On the shipped sample and the default encoder, which is downloaded. Those that need a search are left out."""
    Path("search_spaces").symlink_to(ROOT / "search_spaces")
    lines = [line for block in blocks("shipping.md", "sh") for line in block.splitlines()]
    commands = [line for line in lines if line.startswith("clstune ") and not line.startswith("clstune search")]
    data = next(line for line in lines if line.startswith("DATA=")).removeprefix("DATA=")
    for line in commands:
        _, name, *arguments = shlex.split(line.replace("$DATA", data))
        assert command(f"cls_core.{name}", *arguments) == 0, (line, capsys.readouterr().err)
    capsys.readouterr()
    for example in blocks("shipping.md", "python")[-2:]:
        exec(example, {})
    number, name = capsys.readouterr().out.split()
    assert len(commands) == 15 and name == cls_core.load("model").problem.names[int(number)] == "delivery_delay"
