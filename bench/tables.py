"""The parts of the manual that are made from result files, as Markdown."""

import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial

from bench.arguments import UsageError
from bench.chart import bar_chart
from bench.results import Row, correctness, ratio_summary
from bench.sweep import verdicts
from bench.workloads.groups import GROUPS

Column = Callable[[Row], str]
DECODERS = ["tinyllama", "llama2-7b"]  # Rows of `decode`, which join the group `core`.


def three_digits(key: str, scale: float = 1) -> Column:
    return lambda row: f"{scale * row[key]:#.3g}".rstrip(".") if key in row else ""


def fixed(key: str, decimals: int) -> Column:
    return lambda row: f"{row[key]:,.{decimals}f}" if key in row else ""


def times(peer: str, unit: str = "ms") -> dict[str, Column]:
    scale = {"ms": 1, "µs": 1000}[unit]
    return {
        f"Graphkiln, {unit}": three_digits("graphkiln_ms", scale),
        f"{peer}, {unit}": three_digits("eager_ms", scale),
        "Ratio": three_digits("ratio"),
    }


def ratio_cell(row: Row) -> str:
    return f"{row['ratio']:.2f}" if row.get("correct") else correctness(row).partition(":")[0]


CONTEST: dict[str, Column] = {
    "Graphkiln, ms": three_digits("graphkiln_ms"),
    "Eager, ms": three_digits("eager_ms"),
    "Compiled, ms": three_digits("compiled_ms"),
    "Ratio": ratio_cell,
    "Cold start, s": fixed("cold_s", 1),
    "Peak, MB": fixed("peak_mb", 0),
    "Eager's peak, MB": fixed("peer_peak_mb", 0),
}


def table(heading: str, rows: dict[str, Row], columns: dict[str, Column]) -> str:
    """A column that no row fills is left out."""
    columns = {title: cell for title, cell in columns.items() if any(map(cell, rows.values()))}
    lines = [f"| {heading} | {' | '.join(columns)} |", "|---" * (1 + len(columns)) + "|"]
    for name, row in rows.items():
        lines.append(f"| {name} | {' | '.join(cell(row) for cell in columns.values())} |")
    return "\n".join(lines)


def workload_table(rows: dict[str, Row], columns: dict[str, Column]) -> str:
    return table("Workload", {f"`{name}`": row for name, row in rows.items()}, columns)


def rows_named(names: list[str], results: list[Row]) -> dict[str, Row]:
    """Each with its card. A later file's row replaces an earlier one's."""
    rows = {
        name: row | {"gpu": result["gpu"]}
        for result in results
        for name, row in result.get("rows", {}).items()
    }
    return {name: rows[name] for name in names if name in rows}


def listed(names: list[str], columns: dict[str, Column], results: list[Row]) -> list[str]:
    rows = rows_named(names, results)
    return [workload_table(rows, columns)] if rows else []


def cards_of(rows: dict[str, Row]) -> str:
    return " and an ".join(sorted({row["gpu"] for row in rows.values()}))


def by_ratio(rows: dict[str, Row]) -> str:
    ordered = sorted(rows, key=lambda name: rows[name].get("ratio", 0))
    return workload_table({name: rows[name] for name in ordered}, CONTEST)


def group(names: list[str], results: list[Row]) -> list[str]:
    rows = rows_named(names, results)
    return [f"On an {cards_of(rows)}. {ratio_summary(rows)}", by_ratio(rows)] if rows else []


def headline(results: list[Row]) -> list[str]:
    """It is only ever of the whole group."""
    rows = rows_named(GROUPS["popular"], results)
    if not rows:
        return []
    if lacking := [name for name in GROUPS["popular"] if not rows.get(name, {}).get("correct")]:
        raise UsageError(f"the headline needs right answers for {', '.join(lacking)}")
    mean = statistics.geometric_mean(row["ratio"] for row in rows.values())
    worst = min(rows, key=lambda name: rows[name]["ratio"])
    return [
        f"On {len(rows)} popular architectures in float16, on an {cards_of(rows)}, Graphkiln is"
        f" **{mean:.2f} times** as fast as\nthe faster of eager PyTorch and `torch.compile`, as a"
        f" geometric mean. The worst row is `{worst}`, at {rows[worst]['ratio']:.2f}."
    ]


def chart(results: list[Row]) -> str:
    rows = rows_named(GROUPS["popular"], results)
    title = f"Speed-up over the faster of eager and compiled PyTorch, on an {cards_of(rows)}"
    return bar_chart(title, {name: row["ratio"] for name, row in rows.items()})


def draws(results: list[Row]) -> list[str]:
    paragraphs = []
    for draw in (result for result in results if "drawn" in result and "rows" in result):
        skipped = ", ".join(f"`{name}`" for name in draw["skipped"]) or "none"
        paragraphs += [
            f"Seed {draw['seed']}, with timm {draw['timm']} and transformers"
            f" {draw['transformers']}, on an {draw['gpu']}.\n{ratio_summary(draw['rows'])}",
            by_ratio(draw["rows"]),
            f"Skipped: {skipped}.",
        ]
    return paragraphs


def sweep(results: list[Row]) -> list[str]:
    """A line for each kind of case, of the last sweep on a GPU."""
    sweeps = [result for result in results if "cases" in result and "gpu" in result]
    if not sweeps:
        return []
    cases, kinds = sweeps[-1]["cases"], defaultdict(list)
    for line, row in sorted(cases.items()):
        if row.get("correct"):
            kinds[f"`{line.split()[0]}`"].append(row)
    rows = {
        kind: {
            "count": len(timed),
            "slow": sum(map(verdicts.is_slow, timed)),
            "mean": statistics.geometric_mean(row["ratio"] for row in timed),
            "least": min(row["ratio"] for row in timed),
            "share": 100 * statistics.median(map(verdicts.share_of_roofline, timed)),
        }
        for kind, timed in kinds.items()
    }
    columns = {
        "Cases": fixed("count", 0),
        "Slow": fixed("slow", 0),
        "Mean ratio": fixed("mean", 2),
        "Lowest ratio": fixed("least", 2),
        "Median share of the roofline, %": fixed("share", 0),
    }
    return [f"On an {sweeps[-1]['gpu']}. {verdicts.summary(cases)}", table("Kind", rows, columns)]


# Each gives the paragraphs of a part, or none if there are no results for it.
PARTS: dict[str, Callable[[list[Row]], list[str]]] = {
    "headline": headline,
    "popular": partial(group, GROUPS["popular"]),
    "core": partial(group, GROUPS["core"] + DECODERS),
    "draws": draws,
    "sweep": sweep,
    "attention-kernels": partial(
        listed,
        ["kernel-512-masked", "kernel-512", "kernel-4096", "kernel-4096-causal"],
        times("cuDNN", "µs"),
    ),
    "recurrent": partial(
        listed, ["lstm-b1", "lstm-b20", "gru-b1", "gru-b20", "nms-25200"], times("PyTorch")
    ),
}
