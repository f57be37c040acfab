"""Which cases of a sweep fail, and the report that puts the worst first."""

import statistics

from bench.results import Row

# A shorter case takes little more than its launches do.
LEAST_JUDGED_MS = 0.02
MOST_SLOWDOWN = 1.25


def is_slow(row: Row) -> bool:
    return bool(row["graphkiln_ms"] > max(LEAST_JUDGED_MS, MOST_SLOWDOWN * row["peer_ms"]))


def passes(row: Row) -> bool:
    return bool(row.get("correct")) and not is_slow(row)


def share_of_roofline(row: Row) -> float:
    return float(row["floor_ms"] / row["graphkiln_ms"])


def fault_of(row: Row) -> str:
    if "failure" in row:
        return str(row["failure"])
    return f"WRONG, with an error of {row['error']:.2g} (limit {row['error_limit']:.2g})"


def line_for(name: str, row: Row) -> str:
    times = (f"{1000 * row[key]:10.1f}" for key in ("graphkiln_ms", "peer_ms"))
    mark = "  SLOW" if is_slow(row) else ""
    return f"{''.join(times)}{row['ratio']:7.2f}{share_of_roofline(row):9.0%}  {name}{mark}"


def summary(rows: dict[str, Row]) -> str:
    timed = [row for row in rows.values() if row.get("correct")]
    slow = sum(map(is_slow, timed))
    text = f"Of {len(rows)} cases, {len(timed)} are right, and {slow} of those are slow."
    if not timed:
        return text
    mean = statistics.geometric_mean(row["ratio"] for row in timed)
    return f"{text} The geometric mean of their ratios is {mean:.2f}."


def report(rows: dict[str, Row], shown: int) -> str:
    """Each list has at most `shown` lines."""
    timed = {name: row for name, row in rows.items() if row.get("correct")}
    broken = [f"{name}: {fault_of(row)}" for name, row in rows.items() if name not in timed]
    by_ratio = sorted(timed, key=lambda name: (not is_slow(timed[name]), timed[name]["ratio"]))
    others = [name for name in by_ratio[shown:] if timed[name]["graphkiln_ms"] > LEAST_JUDGED_MS]
    by_roofline = sorted(others, key=lambda name: share_of_roofline(timed[name]))
    lines = broken[:shown]
    for title, names in ("Lowest ratios", by_ratio), ("Furthest from the roofline", by_roofline):
        if names:
            lines.append(f"  Ours, µs  Peer, µs  Ratio Roofline  {title}")
            lines += [line_for(name, timed[name]) for name in names[:shown]]
    return "\n".join([*lines, summary(rows)])
