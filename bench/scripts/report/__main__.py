"""Measures oxccl on this machine's GPU, and rewrites the tables and the chart of docs/performance.md."""

import argparse
import re
import tempfile
from functools import partial
from pathlib import Path

import processes
import pytorch
import sections
from runs import Runs

ROOT = Path(__file__).resolve().parents[3]


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python3 bench/scripts/report", description=__doc__)
    parser.add_argument("sections", nargs="*", help="by name [default: all for one process]")
    parser.add_argument("--oxccl", type=Path, default=ROOT / "target/release/oxccl", help="the binary")
    parser.add_argument("--nccl", type=Path, help="stock NCCL, if `oxccl compare` does not find it")
    parser.add_argument("--corpus", type=Path, help="a folder of schedules with an index.tsv")
    parser.add_argument("--interpreter", type=Path, help="times of MSCCL's interpreter on files of the corpus")
    parser.add_argument("--results", type=Path, help="keep each run's JSON here, and reuse what is there")
    return parser.parse_args()


def replace_section(page: str, name: str, text: str) -> str:
    """The page with the new table. One that has no place there is printed."""
    marked = re.compile(f"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    if not marked.search(page):
        print(f"## {name}\n\n{text}\n")
    return marked.sub(lambda found: f"{found[1]}{text}\n{found[2]}", page)


def main() -> None:
    options = arguments()
    with tempfile.TemporaryDirectory() as scratch:
        runs = Runs(options.oxccl, options.nccl, options.results or Path(scratch))
        apart = processes.SECTIONS | pytorch.SECTIONS
        known = sections.PLAIN | apart
        if options.corpus:
            known["same-path"] = partial(sections.same_path, corpus=options.corpus)
            known["first-call"] = partial(sections.first_call, corpus=options.corpus)
        if options.corpus and options.interpreter:
            known["interpreter"] = partial(sections.interpreter, corpus=options.corpus, times=options.interpreter)
        names = options.sections or [name for name in known if name not in apart]
        if unknown := set(names) - set(known):
            raise SystemExit(f"with these arguments the sections are {', '.join(known)}, not {', '.join(unknown)}")
        tables = {name: known[name](runs) for name in names}
        if "pytorch" in tables:
            (ROOT / "docs/all-reduce.svg").write_bytes(pytorch.chart(runs))
    path = ROOT / "docs/performance.md"
    page = path.read_text()
    for name, text in tables.items():
        page = replace_section(page, name, text)
    path.write_text(page)


main()
