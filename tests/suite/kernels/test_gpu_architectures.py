"""GRAPHKILN_GPU_ARCH plans for other architectures, which use other kernel families."""

import numpy as np
import pytest
import test_matmul
from harness import CASES, model, normal
from test_convolution import FORMS, in_form
from test_matmul import HALF, STEPS, linear, wide
from test_packed_weights import dequantised

pytestmark = pytest.mark.targets("emulated", "gpu")

BERT = CASES / "models/bert_legacy"
LLAMA = CASES / "models/llama_past_dynamo"
slow = pytest.mark.slow("emulated")


@pytest.fixture
def plan_for(monkeypatch):
    return lambda architecture: monkeypatch.setenv("GRAPHKILN_GPU_ARCH", architecture)


@pytest.mark.parametrize(
    "architecture",
    [
        "sm_75",
        "sm_86",
        *(pytest.param(x, marks=slow) for x in ("sm_80", "sm_89", "sm_100", "sm_120")),
    ],
)
def test_models_pass(engine, plan_for, architecture):
    plan_for(architecture)
    assert f", {architecture}," in engine("test", BERT).stderr
    engine("verify", LLAMA / "model.onnx", "--inputs", LLAMA / "test_data_set_0", "--fp16")


def test_a_name_that_is_no_architecture_is_refused(engine, plan_for):
    plan_for("ampere")
    refusal = engine("run", BERT / "model.onnx", status=2).stderr
    assert "'ampere', which is no known architecture; the choices are sm_75, " in refusal


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80"])
def test_few_rows_without_tma(engine, plan_for, architecture):
    plan_for(architecture)
    proto, weights = dequantised(np.uint8, 1544, 40, 128)
    inputs = [normal(rows, 1544) for rows in (1, 20)]
    data_sets = [([x], [np.float32(x @ weights).clip(0)]) for x in inputs]
    engine.check(proto, data_sets, "--fp16", rtol=2**-9, atol=2**-8)


@pytest.mark.parametrize(
    ("element", "flags"), [("float16", []), ("bfloat16", []), ("float", ["--tf32"])]
)
def test_types_that_turing_has_or_lacks(engine, plan_for, element, flags):
    plan_for("sm_75")
    case = linear(element, 200, 136, [1, 131])
    engine.check(*case, "--use", "matmul=ours", *flags, rtol=STEPS[element], atol=2e-5)


def test_turing_keeps_bfloat16_from_the_libraries(engine, plan_for):
    """They would fail on a real card. The emulator's do too."""
    plan_for("sm_75")
    cases = {"matmul": linear("bfloat16", 24, 16, [5]), "conv": in_form("bfloat16", FORMS["stem"])}
    engine.check_all(cases, rtol=STEPS["bfloat16"], atol=2e-5)


@pytest.mark.parametrize("element", ["float", "float16", "double"])
def test_any_matmul_runs_without_a_library(engine, element):
    """The sizes are open, and rows are no multiples of 16 bytes."""
    dtype = {"float": np.float32, "float16": HALF, "double": np.float64}[element]
    text = f"""({element}[batch, m, k] a, {element}[batch, n, k] b) => (y, z) {{
        t = Transpose <perm = [0, 2, 1]> (b) y = MatMul(a, t)
        u = Transpose <perm = [0, 2, 1]> (y) z = MatMul(u, a) }}"""
    data_sets = []
    for batch, m, n, k in [(2, 3, 5, 7), (1, 131, 67, 19), (0, 3, 5, 7), (2, 3, 5, 0)]:
        a, b = (test_matmul.coarse(normal(batch, x, k), 0.5).astype(dtype) for x in (m, n))
        y = (wide(a) @ wide(b).swapaxes(1, 2)).astype(dtype)
        data_sets.append(([a, b], [y, (wide(y).swapaxes(1, 2) @ wide(a)).astype(dtype)]))
    engine.check(model(text), data_sets, "--use", "matmul=ours", rtol=0, atol=0)


@pytest.mark.parametrize("tiling", ["128x128", "128x128m"])
def test_tf32_keeps_a_nan_whose_bits_are_all_set(engine, tiling):
    proto, [([x], [y])] = linear("float", 8, 8, [2])
    x.view(np.uint32)[0, 3], y[0] = 0x7FFFFFFF, np.nan
    engine.check(proto, [([x], [y])], "--tf32", "--use", f"matmul={tiling}", rtol=0, atol=1e-2)


@pytest.mark.targets("gpu")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize("architecture", ["sm_75", "sm_86"])
def test_compute_sanitizer_is_clean(engine, plan_for, architecture, tool):
    plan_for(architecture)
    proto, weights = dequantised(np.uint8, 4416, 24, 96)
    inputs = [normal(rows, 4416) for rows in (1, 20)]
    cases = [
        (proto, [([x], [np.float32(x @ weights).clip(0)]) for x in inputs]),
        test_matmul.with_epilogue("residual", [(1, 9), (3, 47)]),
        in_form("float16", FORMS["stem"]),
        linear("float16", 13, 70, [67]),
    ]
    flags = ["--fp16", "--use", "matmul=ours", "--rtol=4e-3", "--atol=4e-3"]
    engine.sanitize(tool, "test", *(engine.case(*x) for x in cases), *flags)


@pytest.mark.targets("ref")
def test_a_program_is_compiled_for_a_card_that_is_not_there(ref, plan_for, monkeypatch):
    plan_for("sm_86")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    proto = model("(float16[64, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64, dtype=HALF))
    saved = ref.folder / "layer.kiln"
    ref.command("compile", ref.save(proto), "--gpu", "-o", saved)
    assert b"-arch sm_86" in saved.read_bytes()
    assert b"matmul_mma_" in saved.read_bytes()
    ref.command("run", saved, status=3)
    assert "Target: cpu" in ref.command("run", ref.save(proto)).stderr


@slow
@pytest.mark.parametrize("architecture", ["", "sm_75", "sm_89"])
def test_the_self_test_passes(engine, plan_for, architecture):
    plan_for(architecture)
    lines = engine.command("doctor", "--self-test").stdout.splitlines()
    count = sum("ok, with a relative error" in line for line in lines)
    assert count > 40
    assert lines[-1] == f"{count} of {count} checks passed"


@slow
def test_the_self_test_names_the_flag_that_avoids_a_fault(faulty):
    fault = {"GRAPHKILN_FAULTY_KERNEL": "attention_bias"}
    report = faulty.command("doctor", "--self-test", env=fault, status=1).stdout
    failed = [line for line in report.splitlines() if "FAILED" in line]
    assert failed
    assert all(line.endswith("; --use attention=library avoids it") for line in failed)
