"""One suite, written once and run on each target through the driver."""

import os
import sys
from pathlib import Path

import pytest
from harness import ROOT, Engine


def absolute(path):
    return Path(path).resolve()


def pytest_addoption(parser):
    parser.addoption("--targets", default="ref,cpu,emulated", help="also gpu")
    parser.addoption("--binaries", type=absolute, default=ROOT / "build/bin")
    parser.addoption("--full", action="store_true", help="add the slow tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow(*targets): needs --full, on these targets or on all")
    config.addinivalue_line("markers", "targets(*names): makes sense on these targets alone")
    os.environ.setdefault("GRAPHKILN_CACHE_DIR", str(ROOT / "build/cache"))
    package = str(config.getoption("binaries") / "python")
    sys.path.insert(0, package)
    os.environ["PYTHONPATH"] = package


def pytest_ignore_collect(collection_path, config):
    """A build with sanitizers has no Python package and no library to link."""
    if (
        collection_path.name == "interfaces"
        and not (config.getoption("binaries") / "python").exists()
    ):
        return True
    return None


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        metafunc.parametrize("target", metafunc.config.getoption("targets").split(","))


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        target = getattr(item, "callspec", None) and item.callspec.params.get("target")
        only, slow = item.get_closest_marker("targets"), item.get_closest_marker("slow")
        is_slow = slow and (not slow.args or target in slow.args)
        return (not only or target in only.args) and (not is_slow or config.getoption("full"))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture
def engine(target, tmp_path, pytestconfig):
    return Engine(pytestconfig.getoption("binaries"), target, tmp_path)


@pytest.fixture
def faulty(target, tmp_path, pytestconfig):
    """An engine that heeds the variables of tests/faults/planted_fault.cpp."""
    engine = Engine(pytestconfig.getoption("binaries"), target, tmp_path)
    if target != "emulated":
        engine.binary = engine.binary.with_name("graphkiln-faulty")
    return engine


@pytest.fixture
def ref(tmp_path, pytestconfig):
    return Engine(pytestconfig.getoption("binaries"), "ref", tmp_path)
