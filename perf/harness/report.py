"""`perf/run report`: rewrites the marked tables and the plots in the docs from saved results."""

import argparse
import re
from pathlib import Path

from . import plots, tables
from .options import PUBLISHED_RESULTS, ROOT
from .results import Results

PAGES = ("README.md", "docs/performance.md", "docs/tuning.md")
MARKED = re.compile(r"(<!-- perf:([\w-]+) -->).*?(<!-- /perf:\2 -->)", re.DOTALL)


def rewrite(page: str, by_name: dict[str, str]) -> str:
    """Fills each `<!-- perf:NAME -->` … `<!-- /perf:NAME -->`. An unknown name is a KeyError."""
    return MARKED.sub(lambda at: f"{at[1]}\n\n{by_name[at[2]] or 'Not measured.'}\n\n{at[3]}", page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="perf/run report", description=__doc__)
    parser.add_argument("--results", type=Path, default=PUBLISHED_RESULTS, metavar="FILE")
    parser.add_argument("--root", type=Path, default=ROOT, metavar="DIR", help="where the pages are")
    parser.add_argument("--print", action="store_true", help="print the tables and change no file")
    args = parser.parse_args()
    if not args.results.exists():
        parser.error(f"{args.results} does not exist: measure first")
    results = Results(args.results)
    by_name = tables.every(results)
    if args.print:
        print(*(f"{name}\n\n{table}\n" for name, table in by_name.items() if table), sep="\n")
        return
    unused = set(by_name)
    for path in filter(Path.exists, (args.root / page for page in PAGES)):
        page = path.read_text()
        names = {marked[2] for marked in MARKED.finditer(page)}
        if unknown := names - set(by_name):
            parser.error(f"{path} marks {', '.join(unknown)}, but the tables are {', '.join(by_name)}")
        if names:
            path.write_text(rewrite(page, by_name))
            print(f"wrote {path}")
        unused -= names
    for path in plots.draw(results, args.root / "docs" / "plots"):
        print(f"wrote {path}")
    for name in sorted(unused):
        print(f"no page has <!-- perf:{name} --> <!-- /perf:{name} -->")


if __name__ == "__main__":
    main()
