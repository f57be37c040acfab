"""Reads the tables of cases.

A line such as `conv 8x64x56x56 128 3 stride=2` is a call of a function of `chains`. A line in
brackets names the section of those that follow it.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from bench.sweep import chains
from bench.sweep.net import Net

CASES = Path(__file__).with_name("cases.txt")
LAYERS = Path(__file__).with_name("layers.txt")
CPU_BATCH_DIVISOR = 32


def parsed(word: str) -> Any:
    if re.fullmatch(r"-?\d+", word):
        return int(word)
    if re.fullmatch(r"\d+\.\d+", word):
        return float(word)
    if re.fullmatch(r"\d[\dx,]*", word):
        return tuple(map(int, re.findall(r"\d+", word)))
    return word


@dataclass(frozen=True)
class Case:
    line: str
    section: str

    def net(self, target: str) -> Net:
        """In float16 for the GPU. For the CPU it is in float32, and has a smaller batch."""
        net = Net(torch.float16) if target == "gpu" else Net(torch.float32, CPU_BATCH_DIVISOR)
        chain, *words = self.line.split()
        pairs = [word.rpartition("=") for word in words]
        options = {key: parsed(word) for key, _, word in pairs if key}
        getattr(chains, chain)(net, *(parsed(word) for key, _, word in pairs if not key), **options)
        return net


def cases_in(tables: list[Path]) -> list[Case]:
    """A line that is repeated counts once."""
    cases: dict[str, Case] = {}
    for table in tables:
        section = table.stem
        for line in table.read_text().splitlines():
            line = " ".join(line.partition("#")[0].split())
            if line.startswith("["):
                section = line.strip("[]")
            elif line:
                cases.setdefault(line, Case(line, section))
    return list(cases.values())
