"""A benchmark's results: a row of figures for each workload, printed and kept as JSON."""

import json
import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def unfinished(names: Iterable[str]) -> dict[str, Row]:
    """What the file says of the rows that a killed run never reached."""
    return {name: {"failure": "the benchmark was cut short"} for name in names}


def summary_of(error: BaseException) -> str:
    """Its type and its first line, without the colours that PyTorch's exporter adds."""
    line = re.sub(r"\x1b\[\d+m", "", str(error)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line}"


def ratio_summary(rows: dict[str, Row]) -> str:
    """Only a right answer's time counts."""
    ratios = {name: row["ratio"] for name, row in rows.items() if row.get("correct")}
    if not ratios:
        return "No row is correct."
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    text = (
        f"The geometric mean of the {len(ratios)} ratios is {mean:.2f}."
        f" The lowest is {ratios[worst]:.2f}, for `{worst}`."
    )
    others = ", ".join(f"`{name}`" for name in rows if name not in ratios)
    return f"{text} These failed or were wrong, and are left out: {others}." if others else text


def correctness(row: Row) -> str:
    return row.get("failure") or ("correct" if row["correct"] else "WRONG")


def print_row(name: str, verdict: str, row: Row) -> None:
    figures = [f"{key}={x:.4g}" for key, x in row.items() if isinstance(x, float)]
    print(name, verdict, *figures, flush=True)


def save_results(results: Row, path: Path) -> None:
    path.write_text(json.dumps(results, indent=1) + "\n")
