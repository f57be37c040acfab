"""These tests run in this process, where there is no emulated GPU."""

import fcntl
import os
import sys

import pytest
from harness import CASES, ROOT, execute, read_tensors

BERT = CASES / "models/bert_dynamo"


def pytest_collection_modifyitems(items):
    def is_emulated(item):
        return "interfaces" in item.path.parts and "emulated" in item.name

    items[:] = [item for item in items if not is_emulated(item)]


@pytest.fixture
def bert_path():
    return BERT / "model.onnx"


@pytest.fixture
def bert(bert_path, target):
    import graphkiln

    return graphkiln.compile(bert_path, target=target)


@pytest.fixture
def bert_data():
    """Inputs by name, and the outputs that they must give."""
    folder, names = BERT / "test_data_set_0", ["input_ids", "attention_mask", "token_type_ids"]
    return dict(zip(names, read_tensors(folder, "input"), strict=True)), read_tensors(
        folder, "output"
    )


@pytest.fixture(scope="session")
def prefix(tmp_path_factory, pytestconfig):
    """Where the library is installed."""
    build = pytestconfig.getoption("binaries").parent
    if not (build / "cmake_install.cmake").exists():
        pytest.skip("the binaries have no build folder to install from")
    folder = tmp_path_factory.mktemp("prefix")
    execute("cmake", "--install", build, "--prefix", folder)
    return folder


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Building it takes minutes, so the workers of pytest-xdist share one."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "wheel"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not any(folder.glob("*.whl")):
            execute(ROOT / "scripts/build_wheel.sh", folder, sys.executable)
    (built,) = folder.glob("*.whl")
    return built
