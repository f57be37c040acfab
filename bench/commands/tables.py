"""Rewrites the generated parts of docs/performance.md and README.md, and draws its chart.

Their figures are from the files of bench/measured. On a page, each part lies between a comment
that names it and a comment that ends it. One with no results is left alone.
"""

import json
import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

from bench.arguments import UsageError
from bench.paths import MEASURED, ROOT
from bench.results import Row
from bench.tables import PARTS, chart

PAGES = [ROOT / "docs/performance.md", ROOT / "README.md"]
CHART = ROOT / "docs/speed.svg"
MARKED_PART = re.compile(r"(<!-- python -m bench tables: ([\w-]+) -->).*?(<!-- end -->)", re.DOTALL)


def compact(result: Row) -> str:
    """A row to a line, with five digits and without its kernels."""
    result = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.5g}"))
    key = "cases" if "cases" in result else "rows"
    lines = [
        f" {json.dumps(name)}: {json.dumps({k: x for k, x in row.items() if k != 'kernels'})}"
        for name, row in result.pop(key).items()
    ]
    return f'{json.dumps(result)[:-1]}, "{key}": {{\n' + ",\n".join(lines) + "\n}}\n"


def read(path: Path) -> Row:
    try:
        result = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path}: {error}") from None
    keys = set(result) if isinstance(result, dict) else set()
    if not ({"gpu", "rows"} <= keys or "cases" in keys):
        raise UsageError(f"{path} is not a result of run, decode, draw or sweep")
    return dict(result)


def rewritten(text: str, results: list[Row]) -> str:
    def part(found: re.Match[str]) -> str:
        if found[2] not in PARTS:
            raise UsageError(f"a page asks for an unknown part, '{found[2]}'")
        paragraphs = PARTS[found[2]](results)
        return "\n\n".join([found[1], *paragraphs, found[3]]) if paragraphs else found[0]

    return MARKED_PART.sub(part, text)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "results", nargs="*", type=Path, metavar="RESULT", help="is first added to the kept files"
    )
    parser.add_argument("--page", type=Path, action="append", help="in place of the usual two")
    parser.add_argument("--measured", type=Path, default=MEASURED, help="the kept files' folder")


def main(arguments: Namespace) -> int:
    for path in arguments.results:
        text = compact(read(path))
        arguments.measured.mkdir(exist_ok=True)
        (arguments.measured / path.with_suffix(".json").name).write_text(text)
    results = [read(path) for path in sorted(arguments.measured.glob("*.json"))]
    for page in arguments.page or PAGES:
        page.write_text(rewritten(page.read_text(), results))
    if not arguments.page:
        CHART.write_text(chart(results))
    return 0
