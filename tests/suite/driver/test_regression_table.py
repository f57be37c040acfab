"""The commands of `bench` that only read results. `compare` says whether to merge a change."""

import json
import re
import subprocess
import sys

import pytest
from harness import ROOT, execute


def row(ms, *, eager=10.0, spread=0.0, correct=True):
    return {
        "batch": 4,
        "graphkiln_ms": ms,
        "turns_ms": [ms * (1 - spread / 2), ms, ms * (1 + spread / 2)],
        "eager_ms": eager,
        "error": 1e-3 if correct else float("nan"),
        "error_limit": 2e-3,
        "correct": correct,
    }


def bench(*words):
    line = [sys.executable, "-m", "bench", *words]
    return subprocess.run(line, capture_output=True, text=True, check=False, cwd=ROOT)


@pytest.fixture
def compare(tmp_path):
    def call(new, old, *flags):
        for name, rows in (("new", new), ("old", old)):
            (tmp_path / name).write_text(json.dumps({"commit": name, "gpu": "H100", "rows": rows}))
        result = bench("compare", tmp_path / "new", tmp_path / "old", *flags)
        return result.returncode, result.stdout.splitlines()

    return call


def test_the_table_then_accuracy_then_the_verdict(compare):
    assert compare({"a": row(4.0), "b": row(2.0)}, {"a": row(5.0)}) == (
        0,
        [
            "New: new on H100. Old: old on H100.",
            "",
            "| Test | Batch | Rate new | Rate old | Diff | Mark |",
            "|---|--:|--:|--:|--:|---|",
            "| a | 4 | 1,000.0 | 800.0 | +25.0% | 🟢 faster |",
            "| b | 4 | 2,000.0 | none |  | new |",
            "",
            "- a: PASSED, with an error of 0.001 (limit 0.002)",
            "- b: PASSED, with an error of 0.001 (limit 0.002)",
            "",
            "**OK to merge.**",
        ],
    )


@pytest.mark.parametrize(
    ("new", "objection"),
    [
        (row(5.2), "is slower"),
        (row(5.2, spread=0.05), None),
        (row(5.5, spread=0.05), "is slower"),
        (row(5.5, eager=11.0), None),
        (row(6.0, eager=11.0), "is slower"),
        (row(5.0, eager=9.0), None),
        (row(4.0, correct=False), "gives a wrong answer"),
        ({"failure": "it crashed"}, "no longer runs"),
    ],
)
def test_what_stops_a_merge(compare, new, objection):
    status, lines = compare({"a": new}, {"a": row(5.0)})
    verdict = f"**Do not merge:** a {objection}." if objection else "**OK to merge.**"
    assert (status, lines[-1]) == (1 if objection else 0, verdict)


def test_a_model_may_be_left_out_only_on_purpose(compare):
    new, old = {"a": row(5.0)}, {"a": row(5.0), "b": row(5.0)}
    assert compare(new, old)[1][-1] == "**Do not merge:** b no longer runs."
    assert compare(new, old, "--subset")[0] == 0


@pytest.mark.parametrize(
    "text",
    [None, "", "[]", '{"rows": {}}', '{"rows": {"a": {}}}', json.dumps({"rows": {"a": row(0)}})],
)
def test_a_file_that_holds_no_results_is_named(tmp_path, text):
    path = tmp_path / "results.json"
    if text is not None:
        path.write_text(text)
    result = bench("compare", path, path)
    assert result.returncode == 2
    assert str(path) in result.stderr
    assert "Traceback" not in result.stderr


def test_the_baseline_is_the_default_and_holds_only_right_answers():
    result = bench("compare", ROOT / "bench/measured/core.json")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "**OK to merge.**")


def test_the_manual_has_the_figures_of_the_result_files(tmp_path):
    text, page = (ROOT / "docs/performance.md").read_text(), tmp_path / "page.md"
    emptied, count = re.subn(r"-->\n\n(\|.*\n)+", "-->\n\n|\n", text)
    page.write_text(emptied)
    assert count > 0
    assert bench("tables", "--page", page).returncode == 0
    assert page.read_text() == text


def test_comparing_imports_no_heavy_package():
    script = """
import sys, bench.__main__
sys.argv[1:] = ["compare", "bench/measured/core.json"]
bench.__main__.main()
print({"numpy", "onnx", "torch", "graphkiln"} & sys.modules.keys())"""
    assert execute(sys.executable, "-c", script, cwd=ROOT).endswith("set()\n")
