"""Runs the graphkiln command for a benchmark."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import torch

from bench.devices import TORCH_DEVICES
from bench.exporting import NamedArrays, named_arrays
from bench.results import Row
from bench.workloads.kinds import Inputs


def commit_of(binary: Path) -> str:
    version = subprocess.check_output([binary, "--version"], text=True)
    return str(re.findall(r"commit (\w+)", version)[0])


def start_seconds(report: Row) -> float:
    """From the model's file to its first answer, by a report of `graphkiln perf`."""
    return float(report["compile_s"] + report["first_run_s"])


class Driver:
    """The command on one model, with a kernel cache that starts empty."""

    def __init__(self, binary: Path, folder: Path, flags: list[str], target: str = "gpu") -> None:
        self.binary, self.folder, self.flags, self.target = binary, folder, flags, target
        self.model, self.cache = folder / "model.onnx", folder / "cache"
        self.inputs: list[str] = []
        self.timeout: float | None = None  # In seconds, for each call.

    def feed(self, inputs: Inputs) -> None:
        self.feed_arrays(named_arrays(inputs))

    def feed_arrays(self, arrays: NamedArrays) -> None:
        self.inputs = []
        for name, array in arrays.items():
            np.save(self.folder / f"{name}.npy", array)
            self.inputs += ["--input", f"{name}={self.folder / name}.npy"]

    def empty_cache(self) -> None:
        shutil.rmtree(self.cache, ignore_errors=True)

    def call(self, command: str, *words: str) -> str:
        line = [
            str(self.binary),
            command,
            str(self.model),
            f"--{self.target}",
            "--log-level",
            "warning",
        ]
        environment = os.environ | {"GRAPHKILN_CACHE_DIR": str(self.cache)}
        return subprocess.check_output(
            line + self.flags + self.inputs + list(words),
            text=True,
            env=environment,
            timeout=self.timeout,
        )

    def output(self) -> torch.Tensor:
        self.call("run", "--outputs", str(self.folder))
        return self.last_output()

    def last_output(self) -> torch.Tensor:
        """What the last call with `--outputs` wrote."""
        array = onnx.numpy_helper.to_array(onnx.load_tensor(self.folder / "output_0.pb"))
        return torch.tensor(array, device=TORCH_DEVICES[self.target])

    def perf(self) -> Row:
        report: Row = json.loads(self.call("perf", "--json", "-n", "10"))
        return report
