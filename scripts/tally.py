"""Adds up JUnit reports, and ends with "N passed, N failed". A missing report is a failure."""

import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree


def outcome_of(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    if tags & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in tags else "passed"


def main(reports: list[Path]) -> int:
    counts: Counter[str] = Counter()
    for report in reports:
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        if not cases:
            print(f"{report}: no test ran")
        counts.update([outcome_of(case) for case in cases] or ["failed"])
    if counts["skipped"]:
        print(f"{counts['skipped']} skipped")
    print(f"{counts['passed']} passed, {counts['failed']} failed")
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    sys.exit(main([Path(word) for word in sys.argv[1:]]))
