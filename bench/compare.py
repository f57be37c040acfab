"""Compares two result files of run.py, and prints a table in Markdown.

Exits with 1 on a slowdown beyond the noise, a wrong answer, or a model that no longer runs.
"""

import argparse
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BASELINE = Path(__file__).with_name("baseline.json")
# A few turns in one minute can agree better than two runs ever do.
LEAST_NOISE = 0.01


@dataclass(frozen=True)
class Measured:
    batch: int
    rate: float  # Inferences in a second.
    spread: float  # Of its turns, as a share of their median.
    eager_ms: float
    error: float
    error_limit: float
    correct: bool

    @staticmethod
    def of(row: dict[str, Any]) -> "Measured":
        time, turns = row["graphkiln_ms"], row["turns_ms"]
        if not all(0 < x < math.inf for x in (time, row["eager_ms"], row["batch"], *turns)):
            raise ValueError("times and batches must be positive")
        return Measured(
            int(row["batch"]),
            1000 * row["batch"] / time,
            (max(turns) - min(turns)) / time,
            row["eager_ms"],
            float(row["error"]),
            float(row["error_limit"]),
            row["correct"] is True,
        )


Outcome = Measured | str  # Or why the workload did not run.


@dataclass(frozen=True)
class Results:
    commit: str
    gpu: str
    rows: dict[str, Outcome]


def results_in(name: str) -> Results:
    try:
        file = json.loads(Path(name).read_bytes())
        rows = {
            workload: " ".join(row["failure"].split()) if "failure" in row else Measured.of(row)
            for workload, row in file["rows"].items()
        }
        if not rows:
            raise ValueError("it has no rows")
        return Results(file["commit"], file["gpu"], rows)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{name}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise argparse.ArgumentTypeError(f"{name} is not a result of run.py: {cause}") from None


def direction(new: Measured, old: Measured) -> int:
    """1 for a gain and -1 for a loss, beyond the turns' spread and the drift of the machine.

    Eager PyTorch does not change with our commits, so its change is the machine's.
    """
    change, drift = new.rate / old.rate - 1, old.eager_ms / new.eager_ms - 1
    noise = max(new.spread + old.spread, LEAST_NOISE)
    return (change > max(drift, 0) + noise) - (change < min(drift, 0) - noise)


def table_cells(new: Outcome, old: Outcome | None) -> list[str]:
    known = [x for x in (new, old) if isinstance(x, Measured)]
    cells = [str(known[0].batch) if known else ""]
    cells += [f"{x.rate:,.1f}" if isinstance(x, Measured) else "none" for x in (new, old)]
    if len(known) < 2:
        return [*cells, "", "new" if isinstance(new, Measured) else "🔴 fails"]
    mark = {1: "🟢 faster", 0: "", -1: "🔴 slower"}[direction(*known)]
    return [*cells, f"{known[0].rate / known[1].rate - 1:+.1%}", mark]


def accuracy(outcome: Outcome) -> str:
    if isinstance(outcome, str):
        return f"DID NOT RUN: {outcome}"
    verdict = "PASSED" if outcome.correct else "FAILED"
    return f"{verdict}, with an error of {outcome.error:.2g} (limit {outcome.error_limit:.2g})"


def objection(new: Outcome, old: Outcome | None) -> str | None:
    if isinstance(new, str):
        return "no longer runs" if isinstance(old, Measured) else None
    if not new.correct:
        return "gives a wrong answer"
    return "is slower" if isinstance(old, Measured) and direction(new, old) < 0 else None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("new", type=results_in, metavar="NEW")
    parser.add_argument("old", type=results_in, metavar="OLD", nargs="?", default=str(BASELINE))
    parser.add_argument("--subset", action="store_true", help="leave out what NEW did not try")
    arguments = parser.parse_args()
    new, old = arguments.new, arguments.old
    missing = {} if arguments.subset else dict.fromkeys(old.rows, "the new results lack it")
    rows = {name: (x, old.rows.get(name)) for name, x in (missing | new.rows).items()}

    print(f"New: {new.commit} on {new.gpu}. Old: {old.commit} on {old.gpu}.\n")
    print("| Test | Batch | Rate new | Rate old | Diff | Mark |\n|---|--:|--:|--:|--:|---|")
    for name, pair in rows.items():
        print(f"| {' | '.join([name, *table_cells(*pair)])} |")
    print("", *(f"- {name}: {accuracy(pair[0])}" for name, pair in rows.items()), "", sep="\n")
    objections = [f"{name} {cause}" for name, pair in rows.items() if (cause := objection(*pair))]
    print(f"**Do not merge:** {'; '.join(objections)}." if objections else "**OK to merge.**")
    return 1 if objections else 0


if __name__ == "__main__":
    sys.exit(main())
