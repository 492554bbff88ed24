"""The manual: its examples run, its commands and schemas are real, its links resolve, and its plots can be drawn."""

import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from humming.cli import build_parser
from tests.cli.test_cli import save_tokenizer
from tests.support.tiny import quantize_files, save_tiny

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ALL_PAGES = [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("benchmarks/**/*.md"), *ROOT.glob("csrc/*/*.md")]
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(page):
    """Each starts with as many empty lines as make a traceback point into the page."""
    text = page.read_text()
    fences = (fence for fence in FENCE.finditer(text) if fence[2] == "python")
    return ["\n" * text.count("\n", 0, fence.start(3)) + textwrap.dedent(fence[3]) for fence in fences]


def blocks(page):
    return "\n".join(fence[3] for fence in FENCE.finditer(page.read_text()) if fence[2] != "python")


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Tiny models under the names that the examples use. A folder comes before the hub, so nothing is downloaded."""
    root = tmp_path_factory.mktemp("models")
    dense = save_tiny(root / "HuggingFaceTB/SmolLM2-135M-Instruct")
    experts = save_tiny(root / "ibm-granite/granite-3.1-1b-a400m-instruct", "granitemoe")
    sources = {"my-gptq-model": (dense, "gptq"), "my-moe-model": (save_tiny(root / "source", "qwen3_moe"), "awq")}
    for name, (source, scheme) in sources.items():
        (root / name).mkdir()
        quantize_files(source, root / name, scheme, encoding="utf-8")  # PEFT reads no byte-order mark
    for folder in (dense, experts):
        save_tokenizer(folder)
    return root


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name_of)
def test_examples_run(page, models, monkeypatch, restored_transformers):
    monkeypatch.chdir(models)
    names = {}
    for example in examples(page):
        exec(compile(example, page, "exec"), names)


def test_commands_parse():
    lines = [line for page in PAGES for line in re.findall(r"^(?:\$ )?humming (.*)", blocks(page), re.MULTILINE)]
    assert lines
    for line in lines:
        build_parser().parse_args(shlex.split(line, comments=True))


def test_schemas_are_the_operators():
    """Those that the page abbreviates with angle brackets are left out."""
    text = blocks(ROOT / "docs/operators.md")
    schemas = re.findall(r"^\w+\(Tensor[^<>]*? -> .*", text, re.MULTILINE)
    assert schemas
    for schema in schemas:
        written = torch._C.parse_schema(f"humming::{schema}")
        assert str(written) == str(getattr(torch.ops.humming, schema.partition("(")[0]).default._schema)


@pytest.mark.parametrize("page", ALL_PAGES, ids=name_of)
def test_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"]({name_of(page)}) |" not in PAGES[0].read_text()] == []


def test_script_draws_every_image(tmp_path):
    subprocess.check_call([sys.executable, ROOT / "benchmarks/plot.py", "--out", tmp_path])
    assert {path.name for path in tmp_path.iterdir()} == {path.name for path in ROOT.glob("docs/images/*")}
