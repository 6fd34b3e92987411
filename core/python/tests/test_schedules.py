"""Loading, building, checking, writing and drawing."""

import html.parser
import pickle
import subprocess
from pathlib import Path

import pytest

import oxccl
from oxccl import Builder, Chunk


def command(*words):
    return subprocess.run(["oxccl", *words], check=False, capture_output=True, text=True).stdout


def swap(name="swap", ranks=(0, 1)):
    builder = Builder(2)
    for rank in ranks:
        builder.add(Chunk.input(1 - rank), Chunk.input(rank), Chunk.output(rank))
    return builder.build(name, "all_reduce")


def test_a_built_in_is_the_commands_and_survives_a_file_and_a_pickle():
    tree = oxccl.generate("Tree", "broadcast", 7, root=3, channels=2)
    assert tree.xml() == command("gen", "tree", "broadcast", "--ranks=7", "--root=3", "--channels=2")
    assert (tree.name, tree.collective, tree.ranks, tree.root) == ("tree_broadcast", "broadcast", 7, 3)
    tree.save("tree.xml")
    assert oxccl.load(Path("tree.xml")) == oxccl.loads(tree.xml()) == pickle.loads(pickle.dumps(tree)) == tree
    assert tree != oxccl.generate("tree", "broadcast", 7, root=2, channels=2)
    assert oxccl.check("tree.xml") == oxccl.Check("ok", ()) and oxccl.check("tree.xml")


def test_a_built_schedule_passes_the_commands_check_and_keeps_its_sizes():
    swap().with_sizes("1K", 1 << 20).save("swap.xml")
    assert command("check", "swap.xml").startswith("swap.xml: ok\n")
    loaded = oxccl.load("swap.xml")
    assert (loaded.sizes, loaded.chunks, loaded.in_place, loaded.out_of_place) == ((1024, 1 << 20), 1, True, True)


@pytest.mark.parametrize(
    ("verdict", "old", "new"),
    [
        ("malformed", "</algo>", ""),
        ("wrong-result", 'type="rrc"', 'type="r"'),
        ("deadlock", 'depid="-1" deps="-1"', 'depid="0" deps="1"'),
    ],
)
def test_a_refusal_carries_the_commands_verdict_and_findings(verdict, old, new):
    text = swap().xml().replace('hasdep="0"', 'hasdep="1"')
    assert old in text
    Path("bad.xml").write_text(text.replace(old, new))
    with pytest.raises(oxccl.Refusal) as caught:
        oxccl.load("bad.xml")
    refusal = pickle.loads(pickle.dumps(caught.value))
    assert refusal.verdict == verdict and refusal.findings
    assert command("check", "bad.xml") == f"bad.xml: {refusal}\n"
    assert oxccl.check("bad.xml") == oxccl.Check(verdict, refusal.findings) and not oxccl.check("bad.xml")


def test_a_missing_file_is_unreadable_and_marks_and_line_ends_change_nothing():
    assert oxccl.check("absent.xml").verdict == oxccl.check(".").verdict == "unreadable"
    assert oxccl.loads("\ufeff" + swap().xml().replace("\n", "\r\n")) == swap()


def test_a_builders_mistake_is_raised_at_once_and_adds_nothing():
    builder = Builder(1)
    with pytest.raises(oxccl.Refusal, match="^malformed\n  rank 5's .* does not exist$"):
        builder.copy(Chunk.input(5), Chunk.output(0))
    builder.copy(Chunk.input(0), Chunk.output(0))
    assert builder.build("copy", "all_gather").ranks == 1


@pytest.mark.parametrize(
    ("message", "wrong"),
    [
        ("expected one of ring", lambda: oxccl.generate("star", "all_reduce", 4)),
        ("expected one of all_reduce", lambda: oxccl.generate("ring", "sum", 4)),
        ("has no root", lambda: oxccl.generate("ring", "all_reduce", 4, root=1)),
        ("ranks cannot be -1", lambda: oxccl.generate("ring", "all_reduce", -1)),
        ("rank", lambda: oxccl.generate("ring", "all_reduce", 0)),
        ("node", lambda: oxccl.generate("ring", "all_reduce", 4, ranks_per_node=0)),
        ("not 0", lambda: Builder(0)),
        ("index cannot be -1", lambda: Builder(2).copy(Chunk.input(0, -1), Chunk.output(1))),
        ("K, M or G", lambda: swap().with_sizes("big")),
        ("no call has", lambda: swap().with_sizes("2K", "1K")),
    ],
)
def test_wrong_arguments_are_named(message, wrong):
    with pytest.raises(ValueError, match=message):
        wrong()


class Document(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def page_in_a_notebook(value):
    [(tag, attributes)] = Document(value._repr_html_()).tags
    assert (tag, attributes["sandbox"]) == ("iframe", "allow-scripts")
    return Document(attributes["srcdoc"])


def test_a_notebook_gets_the_page_with_the_name_as_text():
    name = '"></iframe></title><img src=x onerror=alert(1)>&amp;'
    page = page_in_a_notebook(swap(name))
    assert name in page.text and "img" not in dict(page.tags)
    assert "timeline" in [attributes.get("id") for _, attributes in page.tags]


def test_a_refusal_draws_its_faults():
    with pytest.raises(oxccl.Refusal) as caught:
        swap(ranks=[0])
    page = page_in_a_notebook(caught.value)
    assert caught.value.verdict == "wrong-result" and caught.value.findings[0] in page.text
    assert "timeline" in [attributes.get("id") for _, attributes in page.tags]
