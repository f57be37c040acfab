"""The benchmarks: their peer, their workloads and cases, and the commands that judge them."""

import json
import subprocess
import sys

import numpy as np
import pytest
from harness import ROOT, execute, model, normal

pytestmark = pytest.mark.slow


def in_bench(script):
    pytest.importorskip("torch")
    start = "import torch\nfrom bench import peer"
    return execute(sys.executable, "-c", f"{start}\n{script}", cwd=ROOT)


def bench(*words):
    line = [sys.executable, "-m", "bench", *map(str, words)]
    return subprocess.run(line, capture_output=True, text=True, check=False, cwd=ROOT)


def test_every_command_imports_and_declares_its_arguments():
    printed = in_bench("""
import argparse, importlib, pkgutil, bench.commands
from bench.__main__ import COMMANDS
modules = {x.name for x in pkgutil.iter_modules(bench.commands.__path__)}
for name in modules:
    importlib.import_module(f"bench.commands.{name}").add_arguments(argparse.ArgumentParser())
print({name.replace("-", "_") for name in COMMANDS} ^ modules)""")
    assert printed == "set()\n"


def test_the_compiled_peer_is_frozen_while_dynamo_traces():
    printed = in_bench("""
from torch._dynamo.utils import is_parameter_freezing
torch.set_grad_enabled(False)
torch.compile = lambda model, **options: lambda x: print(is_parameter_freezing())
peer.compiled(torch.nn.Linear(2, 2), (torch.ones(2),))""")
    assert printed == "True\n"


def test_only_a_16_bit_model_of_images_is_compiled_in_one_layout():
    printed = in_bench("""
for axes, dtype in (2, torch.float16), (3, torch.float16), (2, torch.float32), (1, torch.float16):
    model = getattr(torch.nn, f"Conv{axes}d")(3, 4, 2).to(dtype)
    layouts = peer.layouts(model, (torch.ones(1, 3, *[5] * axes, dtype=dtype),))
    print([net.weight.stride(1) == 1 for net, _ in peer.layouts_to_compile(layouts)])""")
    assert printed == "[True]\n[True]\n[False, True]\n[False, True]\n"


def test_a_1d_convolution_keeps_its_channels_last():
    printed = in_bench("""
model, x = torch.nn.Conv1d(4, 6, 3, 2, padding=3, dilation=2, groups=2), torch.randn(2, 4, 20)
_, (other, _) = peer.layouts(model, (x,))
torch.testing.assert_close(other(x), model(x))
print(other(x).stride(1))""")
    assert printed == "1\n"


def test_a_model_that_needs_contiguous_tensors_has_one_layout():
    printed = in_bench("""
model = torch.nn.Conv2d(3, 4, 2)
model.register_forward_hook(lambda layer, inputs, y: y.view(2, -1))
print(len(peer.layouts(model, (torch.ones(2, 3, 5, 5),))))""")
    assert printed == "1\n"


def test_a_vision_transformer_cuts_its_patches_with_a_gemm():
    printed = in_bench("""
from transformers import ViTConfig, ViTModel
sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "image_size": 48}
model, x = ViTModel(ViTConfig(num_hidden_layers=1, **sizes)).eval(), torch.randn(2, 3, 48, 48)
_, (other, _) = peer.layouts(model, (x,))
torch.testing.assert_close(other(x)[0], model(x)[0], atol=1e-4, rtol=1e-4)
print(any(isinstance(module, peer.PatchProjection) for module in other.modules()))""")
    assert printed == "True\n"


def test_the_groups_name_workloads():
    printed = in_bench("""
from bench.workloads.drawn import chosen_workloads
print(len(chosen_workloads(["popular", "vit-base-b32"])), len(chosen_workloads(["core"])))""")
    assert printed == "20 15\n"
    assert "unknown names: timm:nothing" in bench("run", "timm:nothing").stderr


def test_the_sweep_has_the_heavy_layers_of_the_popular_workloads():
    pytest.importorskip("diffusers")
    assert bench("layers").stdout == (ROOT / "bench/sweep/layers.txt").read_text()


def test_every_case_of_the_sweep_builds():
    printed = in_bench("""
from bench.sweep.cases import CASES, LAYERS, cases_in
print(sum(case.net("gpu").least_bytes > 0 for case in cases_in([CASES, LAYERS])))""")
    assert int(printed) >= 300


def test_each_kind_of_case_is_the_same_in_onnx_and_in_pytorch():
    printed = in_bench("""
import onnxruntime
from bench.sweep.cases import CASES, cases_in
from bench.sweep.trials import judged, tensors_of
nets = [(case.line.split()[0], case.net("cpu")) for case in cases_in([CASES])]
for kind, net in dict(sorted(nets, key=lambda pair: -pair[1].least_bytes)).items():
    inputs, tensors = tensors_of(net, 0, "cpu")
    session = onnxruntime.InferenceSession(net.model(0).SerializeToString())
    (got,) = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    print(kind, judged(torch.tensor(got), net.run_eagerly(tensors), 1e-4)["correct"])""")
    assert "attention True" in printed
    assert "False" not in printed


@pytest.mark.targets("cpu")
def test_the_cpu_races_a_file_beside_its_peer(engine):
    pytest.importorskip("torch")
    path = engine.save(model("(float[n, 64] x) => (y) { y = MatMul (x, w) }", w=normal(64, 8)))
    results = engine.folder / "results.json"
    words = ["cpu", path, "--peer", "onnxruntime", "--threads", 1, "--turns", 1, "--json", results]
    assert "its inputs in" in bench(*words).stderr
    np.savez(path.with_suffix(".npz"), x=normal(3, 64))
    assert bench(*words, "--start", "--processor-time").returncode == 0
    row = json.loads(results.read_text())["threads"]["1"][str(path)]
    assert row["ratio"] == pytest.approx(row["onnxruntime_ms"] / row["graphkiln_ms"])
    assert 0 < row["graphkiln_peak_mb"] < 200


@pytest.mark.targets("cpu", "gpu")
def test_the_sweep_goes_on_after_a_case_that_fails(engine):
    pytest.importorskip("torch")
    if engine.target == "cpu":
        pytest.importorskip("openvino")
    table, results = engine.folder / "table.txt", engine.folder / "results.json"
    table.write_text(
        "[small]\nconv 2x16x20 16 3 then=silu\nconv 2x16x20 16 3 groups=3\nsoftmax 4x8"
    )
    done = bench("sweep", "--table", table, "--target", engine.target, "--json", results)
    cases = json.loads(results.read_text())["cases"]
    assert done.returncode == 1
    assert done.stdout.startswith("conv 2x16x20 16 3 groups=3: ")
    assert sorted(row.get("correct", False) for row in cases.values()) == [False, True, True]


def test_a_case_is_slow_only_past_both_limits():
    printed = in_bench("""
from bench.sweep.verdicts import report
times = {"short": (0.019, 0.001), "near": (1.2, 1), "behind": (1.3, 1), "ahead": (1, 2)}
rows = {
    name: {"graphkiln_ms": ours, "peer_ms": peer, "ratio": peer / ours, "floor_ms": 0}
    for name, (ours, peer) in times.items()
}
print(report({name: row | {"correct": True} for name, row in rows.items()}, 9))""")
    lines = printed.splitlines()
    assert [line.split("%")[1].split() for line in lines[1:-1]] == [
        ["behind", "SLOW"],
        ["short"],
        ["near"],
        ["ahead"],
    ]


def test_a_seed_orders_the_families():
    pytest.importorskip("timm")
    script = """
from bench.workloads.drawn import LIBRARIES, candidates
for seed in 1, 2:
    print(*(family for library in LIBRARIES for family, _ in candidates(library, seed)))"""
    printed = in_bench(script)
    first, second = map(str.split, printed.splitlines())
    assert in_bench(script) == printed
    assert first != second
    assert sorted(first) == sorted(second)
    assert "resnet" not in first


def test_a_draw_says_why_it_skips_a_model():
    pytest.importorskip("timm")
    printed = in_bench("""
from bench.commands.draw import objection_to
for name in "transformers:clip", "timm:test_resnet", "timm:lcnet_100":
    print(objection_to(name, 300))""")
    assert printed.splitlines() == [
        "Unsuitable: it is made of several models",
        "Unsuitable: it has 469,688 weights",
        "None",
    ]


def test_the_cpu_draws_small_models_and_gives_them_one_item(tmp_path):
    pytest.importorskip("timm")
    printed = in_bench(f"""
from pathlib import Path
from bench.commands.cpu import objection_to
for name in "timm:vit_large_patch16_224", "timm:lcnet_100":
    print(objection_to(name, Path({str(tmp_path)!r}), ["onnxruntime"]))""")
    assert printed.splitlines() == ["Unsuitable: it has 304,326,632 weights", "None"]
    assert np.load(tmp_path / "timm:lcnet_100/inputs.npz")["input0"].shape == (1, 3, 224, 224)


def test_the_headline_is_the_mean_of_the_whole_group(tmp_path):
    names = in_bench("from bench.workloads.groups import GROUPS\nprint(*GROUPS['popular'])").split()
    rows = {name: {"ratio": 2.0, "graphkiln_ms": 1.0, "correct": True} for name in names}
    rows["esrgan-b2"]["ratio"], rows["swin-base-b32"]["ratio"] = 0.5, 8.0
    page, results = tmp_path / "page.md", tmp_path / "results.json"
    parts = [
        f"<!-- python -m bench tables: {x} -->\n<!-- end -->\n" for x in ("headline", "popular")
    ]
    page.write_text("".join(parts))

    def tables():
        results.write_text(json.dumps({"gpu": "H100", "rows": rows}))
        return bench("tables", results, "--page", page, "--measured", tmp_path / "kept")

    assert tables().returncode == 0
    assert "**2.00 times**" in page.read_text()
    assert "The worst row is `esrgan-b2`, at 0.50." in page.read_text()
    assert "|---|---|---|\n| `esrgan-b2` | 1.00 | 0.50 |\n" in page.read_text()
    rows["esrgan-b2"]["correct"] = False
    assert "the headline needs right answers for esrgan-b2" in tables().stderr


@pytest.mark.targets("cpu", "gpu")
def test_two_drivers_take_turns_on_one_export(engine):
    pytest.importorskip("torch")
    results, exports = engine.folder / "results.json", engine.folder / "exports"
    line = [sys.executable, "-m", "bench", "two-drivers", "layernorm-tiny", "--json", results]
    line += ["--old", engine.binary, "--new", engine.binary, "--target", engine.target]
    line += ["--exports", exports]

    def outcome(allowed):
        status = subprocess.run([*line, "--allow", allowed], cwd=ROOT).returncode
        row = json.loads(results.read_text())["rows"]["layernorm-tiny"]
        return status, row["agree"], len(row["old_turns_ms"]), len(row["new_turns_ms"])

    words = ["export", "layernorm-tiny", "--exports", exports, "--target", engine.target]
    execute(sys.executable, "-m", "bench", *words, "--models-only", cwd=ROOT)
    assert (exports / "layernorm-tiny/model.onnx").exists()
    assert not list(exports.rglob("*.npy"))
    assert outcome("1e6") == (0, True, 3, 3)
    written = (exports / "layernorm-tiny/model.onnx").stat().st_mtime_ns
    assert outcome("1e-6") == (1, True, 5, 5)
    assert (exports / "layernorm-tiny/model.onnx").stat().st_mtime_ns == written
