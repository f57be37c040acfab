"""The example for Ray Data, on a cluster of two nodes."""

import os
import runpy
import signal
import subprocess
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from graphkiln._ray import kept_local
from harness import ROOT


def workers():
    found = subprocess.run(["pgrep", "-f", "^ray::MapWorker"], capture_output=True, check=False)
    return [int(pid) for pid in found.stdout.split()]


def test_no_row_is_lost_with_a_worker(tmp_path):
    example, killed = runpy.run_path(ROOT / "examples/embed_parquet.py"), []
    sentences = [f"Kiln {i} is {'very ' * (i % 7)}hot." for i in range(1500)]
    pq.write_table(pa.table({"sentence": sentences}), source := tmp_path / "sentences.parquet")

    def kill_one_midway():
        while not any((tmp_path / "out").glob("*.parquet")):
            time.sleep(0.05)
        os.kill(victim := workers()[0], signal.SIGKILL)
        killed.append((victim, len(list((tmp_path / "out").glob("*.parquet")))))

    with kept_local():
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        for _ in range(2):
            cluster.add_node(num_cpus=2, include_dashboard=False, node_ip_address="127.0.0.1")
    try:
        example["start_ray"](cluster.address)
        threading.Thread(target=kill_one_midway, daemon=True).start()
        example["embed"](str(source), str(tmp_path / "out"), 2)
    finally:
        ray.shutdown()
        cluster.shutdown()
    assert killed[0][1] < len(list((tmp_path / "out").glob("*.parquet")))

    table = pq.read_table(tmp_path / "out").to_pydict()
    assert sorted(table["sentence"]) == sorted(sentences)
    alone = example["Embedder"](*example["model_files"]())({"sentence": table["sentence"]})
    np.testing.assert_allclose(
        np.reshape(table["embedding"], (1500, -1)), alone["embedding"], atol=1e-5
    )
