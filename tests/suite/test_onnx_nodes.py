"""ONNX's own node tests, for every operator that is listed as supported."""

import re
from pathlib import Path

import onnx
import pytest

NODE_TESTS = Path(onnx.__file__).parent / "backend/test/data/node"
SHARES = 8

# Forms of supported operators that are refused, by the words of the refusal.
REFUSALS = re.compile(r"element type \w+ is not supported|only tensors are supported|training mode")


@pytest.mark.slow("emulated")
@pytest.mark.parametrize("share", range(SHARES))
def test_node_tests_pass_or_are_refused_by_name(engine, share):
    if not NODE_TESTS.is_dir():
        pytest.skip("this release of onnx ships no node tests")
    supported = set(engine.command("onnx", "--list").stdout.split())
    folders = sorted(NODE_TESTS.iterdir())[share::SHARES]
    cases = [
        f
        for f in folders
        if all(node.op_type in supported for node in onnx.load(f / "model.onnx").graph.node)
    ]
    result = engine("test", *cases, status=None)
    assert result.stdout.endswith(" failed\n"), result.stderr
    *lines, total = result.stdout.splitlines()
    assert [
        line for line in lines if not line.endswith(": passed") and not REFUSALS.search(line)
    ] == []
    assert int(total.split()[0]) >= 70
