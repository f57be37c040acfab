"""What pip builds and installs, in clean environments outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, execute
from test_documents import snippets
from test_extras import Installation, commands
from test_ray import without_network

pytestmark = pytest.mark.slow


def install_and_use(requirement, folder, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    options, tools = {"cwd": folder, "env": environment}, folder / "venv/bin"
    execute(sys.executable, "-m", "venv", "venv", **options)
    execute(tools / "pip", "install", requirement, "huggingface_hub", "tokenizers", **options)
    shutil.copy(ROOT / "examples/embeddings.py", folder)
    assert "1.00  0.77" in execute(tools / "python", "embeddings.py", **options)
    (package,) = folder.glob("venv/lib/*/site-packages/graphkiln")
    assert {"py.typed", "_core.pyi"} <= {path.name for path in package.iterdir()}
    return execute(tools / "graphkiln", "doctor", **options)


def test_a_wheel_from_the_sdist_is_manylinux_and_finds_nvidias_wheels(wheel, tmp_path):
    assert "manylinux" in wheel.name
    report = install_and_use(f"{wheel}[cuda]", tmp_path, LD_LIBRARY_PATH="")
    for library in ("libnvrtc", "libcublasLt"):
        assert f"site-packages/nvidia/cu13/lib/{library}" in report


def newer_pythons():
    """One of each version from 3.12 on, from the path or from pyenv."""
    found = {}
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for minor in range(12, 16):
        for python in [
            shutil.which(f"python3.{minor}"),
            *pyenv.glob(f"versions/3.{minor}.*/bin/python"),
        ]:
            if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                found[minor] = python
    return list(found.values())


def follow_getting_started(installed):
    page = "docs/getting-started.md"
    *lines, serve = commands(page, "graphkiln")
    assert installed.python(*snippets(page, "python")) == "0.77\n"
    assert "Time by ONNX operator" in installed.shell("\n".join(lines))
    (ask,) = commands(page, "curl")
    script = f"""{serve} >&2 &
trap "kill $!" EXIT
{ask} -sf --retry 300 --retry-delay 1 --retry-all-errors"""
    answer = json.loads(without_network(script, **installed.options))
    assert len(answer["data"][0]["embedding"]) == 384


def test_one_wheel_runs_the_first_page_on_two_versions_of_python(tmp_path):
    pythons = newer_pythons()
    if len(pythons) < 2:
        pytest.skip("this needs two versions of Python from 3.12 on")
    execute(ROOT / "scripts/build_wheel.sh", tmp_path, pythons[0])
    (wheel,) = tmp_path.glob("*-cp312-abi3-manylinux*.whl")
    for number, python in enumerate([pythons[0], pythons[-1]]):
        (place := tmp_path / str(number)).mkdir()
        follow_getting_started(Installation(f"{wheel}[hub,text,serve]", place, python))


def test_a_git_url_installs(tmp_path):
    source = tmp_path / "source"
    for name in execute("git", "ls-files", ":!tests", cwd=ROOT).splitlines():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    for words in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
        execute(
            "git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *words, cwd=source
        )
    assert "cache" in install_and_use(f"git+{source.as_uri()}", tmp_path).lower()
