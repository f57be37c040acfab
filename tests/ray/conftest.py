"""By default Ray binds every interface and probes for clouds, so these need their own network."""

import socket
import sys
from pathlib import Path

import pytest

sys.path[:0] = [str(Path(__file__).parents[1] / x) for x in ("suite", "suite/interfaces")]


def pytest_sessionstart():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.exit("tests/suite/interfaces/test_ray.py runs these in a network namespace", 2)
