"""The tests that come with onnx. onnx_exceptions.txt lists those that fail, and why."""

import os
from pathlib import Path

import pytest
from onnx_node_cases import node_cases_in

SHARES = 24


def exceptions():
    """For each, whether it must fail."""
    lines = Path(__file__).with_name("onnx_exceptions.txt").read_text().splitlines()
    return {line.strip(" ?"): "?" not in line for line in lines if line.startswith("  ")}


@pytest.fixture(scope="module")
def data():
    """GRAPHKILN_ONNX_TESTS can name a copy, for a machine with another release of onnx."""
    copy = os.environ.get("GRAPHKILN_ONNX_TESTS")
    return Path(copy) if copy else node_cases_in(os.environ["GRAPHKILN_CACHE_DIR"])


def all_cases(data):
    return sorted(data.glob("*/test_*"))


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("share", range(SHARES))
def test_exactly_the_listed_cases_fail(engine, data, share):
    cases = all_cases(data)[share::SHARES]
    if engine.target == "emulated":
        cases = cases[::4]  # It takes a second to compile each.
    result = engine("test", *cases, status=None)
    assert result.stdout.endswith(" failed\n"), result.stderr
    verdicts = {}
    for line in result.stdout.splitlines():
        if line.startswith(str(data)):
            name, _, verdict = line.removeprefix(f"{data}/").partition(": ")
            verdicts[name] = verdict
    assert len(verdicts) == len(cases)
    listed = exceptions()
    assert {
        name: text
        for name, text in verdicts.items()
        if (listed.get(name) if text == "passed" else name not in listed)
    } == {}
    assert "internal error" not in result.stdout


def test_every_exception_is_a_case(data):
    assert exceptions().keys() <= {str(case.relative_to(data)) for case in all_cases(data)}
