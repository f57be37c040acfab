"""The places in the repository that the benchmarks use."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILT_DRIVER = ROOT / "build/bin/graphkiln"
MEASURED = ROOT / "bench/measured"
BASELINE = MEASURED / "core.json"
SKELETONS = ROOT / "build/exports/skeletons"
TENSORFLOW_GRAPHS = ROOT / "build/exports/tensorflow"
