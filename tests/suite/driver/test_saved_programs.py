""".kiln files, through the driver."""

import json
import resource
import shutil
import signal
import struct
import subprocess
import time

import numpy as np
import onnx
import pytest
from harness import CASES, NO_GPU, ROOT, model, normal, read_tensors, token_inputs

BERT = CASES / "models/bert_dynamo/model.onnx"
INPUTS = list(token_inputs(2, 5).values())


def sections_of(data):
    """Reads a file as docs/file-format.md describes it."""
    xxhash = pytest.importorskip("xxhash")
    magic, version, size, table_size, digest = struct.unpack_from("<8sQQQ32s", data)
    table, sections, start = data[64 : 64 + table_size], {}, 64 + table_size
    assert (magic, version, size) == (b"\x89KILN\r\n\x1a", 1, len(data))
    assert xxhash.xxh3_128_hexdigest(table) == digest.decode()
    while table:
        layout = struct.Struct(f"<Q{struct.unpack_from('<Q', table)[0]}sQ32s")
        (_, name, size, digest), table = layout.unpack_from(table), table[layout.size :]
        start += -start % 64
        sections[name.decode()] = data[start : start + size]
        assert xxhash.xxh3_128_hexdigest(sections[name.decode()]) == digest.decode()
        start += size
    return sections


def saved_options(path):
    return json.loads(sections_of(path.read_bytes())["options"])


def edit_options(path, old, new):
    """Replaces some text by other text of its length, and mends the checksums."""
    xxhash, data = pytest.importorskip("xxhash"), path.read_bytes()
    before = sections_of(data)["options"]
    after = before.replace(old, new)
    assert (after != before, len(after)) == (True, len(before))
    digests = [xxhash.xxh3_128_hexdigest(x).encode() for x in (before, after)]
    data = data.replace(before, after).replace(*digests)
    table = data[64 : 64 + struct.unpack_from("<Q", data, 24)[0]]
    path.write_bytes(data[:32] + xxhash.xxh3_128_hexdigest(table).encode() + data[64:])


@pytest.fixture
def saved(ref):
    ref("compile", BERT, "-o", ref.folder / "bert.kiln")
    return ref.folder / "bert.kiln"


@pytest.mark.parametrize("flags", [[], ["--fp16"]])
def test_a_saved_program_gives_the_same_bits(engine, flags):
    path = engine.folder / "bert.kiln"
    engine("compile", BERT, "-o", path, *flags)
    for got, want in zip(engine.run(path, INPUTS), engine.run(BERT, INPUTS, *flags), strict=True):
        assert got.tobytes() == want.tobytes()
    options = saved_options(path)
    assert (options["target"], options["precision"]) == (
        engine.flag[2:],
        "fp16" if flags else "fp32",
    )


@pytest.mark.targets("gpu")
def test_loading_compiles_no_kernel(engine):
    path, empty = engine.folder / "bert.kiln", {"GRAPHKILN_CACHE_DIR": str(engine.folder / "cache")}
    engine("compile", BERT, "-o", path, "--fp16")
    report = json.loads(engine.command("perf", path, "--json", "-n", 1, env=empty).stdout)
    assert (report["target"], report["kernels_compiled"]) == ("gpu", 0)


def test_every_command_takes_one(ref, saved):
    for command in ("run", "time", "perf", "verify", "read", "params"):
        assert ref.command(command, saved).stdout
    ref.command("compile", saved, "-o", saved)
    assert sections_of(saved.read_bytes())["model"] == BERT.read_bytes()
    assert "precision" in ref.command("run", saved, "--fp16", status=2).stderr


def test_external_weights_are_inside(ref):
    weights, folder = normal(40, 40), ref.folder / "source"
    proto = model("(float[n, 40] x) => (float[n, 40] y) { y = MatMul(x, w) }", w=weights)
    folder.mkdir()
    onnx.save(proto, folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    ref("compile", folder / "model.onnx", "-o", ref.folder / "a.kiln")
    shutil.rmtree(folder)
    np.testing.assert_array_equal(
        ref.run(ref.folder / "a.kiln", [np.eye(40, dtype=np.float32)])[0], weights
    )


def test_a_cut_or_altered_or_newer_file_is_refused(ref, saved):
    data = saved.read_bytes()

    def refusal(contents):
        saved.write_bytes(contents)
        message = ref("params", saved, status=2).stderr
        assert saved.name in message
        return message

    for length in (3, 8, 20, 63, 100, len(data) // 2, len(data) - 1):
        assert "cut short" in refusal(data[:length])
    assert "empty" in refusal(b"")
    assert "altered" in refusal(data + b"\0")
    assert "newer" in refusal(data[:8] + b"\2" + data[9:])
    assert "not a saved program" in refusal(b"PK" + data[2:])
    for at in (*range(24, 260, 7), len(data) // 2, len(data) - 1):
        assert "altered" in refusal(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


def test_a_size_that_is_no_whole_number_is_refused(ref):
    path = ref.folder / "fixed.kiln"
    ref("compile", BERT, "--fix-dim", "batch=1234", "-o", path)
    edit_options(path, b"1234", b"1e99")
    assert "a size is no whole number" in ref("params", path, status=2).stderr


def test_flags_are_saved_and_later_ones_go_on_top(ref):
    path = ref.folder / "a.kiln"
    flags = ["--use", "matmul=library", "--disable-pass", "fold_bias", "--fix-dim", "@batch", 2]
    ref("compile", BERT, *flags, "-o", path)
    ref("compile", path, "--disable-pass", "use_wgmma,use_cudnn", "-o", path)
    options = saved_options(path)
    assert (options["use"], options["fixed_dims"]) == (["matmul=library"], {"batch": 2})
    assert sorted(options["disabled_passes"]) == ["fold_bias", "use_cudnn", "use_wgmma"]


@pytest.mark.targets("emulated", "gpu")
def test_a_forced_kernel_is_used_after_loading(engine):
    path, flags = engine.folder / "a.kiln", ["--fp16", "--use", "matmul=library"]
    engine("compile", BERT, *flags, "-o", path)
    forced = engine.launches(path)
    assert forced == engine.launches(BERT, *flags)
    assert forced != engine.launches(path, "--use", "matmul=ours")


def test_a_saved_pass_or_kernel_that_no_longer_exists_is_dropped(ref):
    path = ref.folder / "a.kiln"
    ref("compile", BERT, "--use=matmul=ours", "--disable-pass=fold_bias,use_cudnn", "-o", path)
    edit_options(path, b"fold_bias", b"fold_gone")
    edit_options(path, b"=ours", b"=gone")
    ref("compile", path, "-o", path)
    options = saved_options(path)
    assert (options["use"], options["disabled_passes"]) == ([], ["use_cudnn"])
    edit_options(path, b"fp32", b"fp99")
    assert "precision must be one of" in ref("params", path, status=2).stderr


def test_an_interrupted_save_leaves_the_earlier_file(ref, saved):
    before = saved.read_bytes()
    # The system ends a process whose file outgrows this limit.
    result = subprocess.run(
        [ref.binary, "compile", BERT, "--ref", "--fp16", "-o", saved],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2),
        capture_output=True,
        cwd=ref.folder,
        check=False,
    )
    assert result.returncode != 0
    assert saved.read_bytes() == before
    assert "missing" in ref("compile", BERT, "-o", ref.folder / "missing/a.kiln", status=3).stderr


@pytest.mark.slow
def test_after_a_kill_the_file_is_the_old_or_the_new(ref):
    """Kills come at random moments from when the draft appears."""
    proto = model("(float[n, 2048] x) => (y) { y = MatMul(x, w) }", w=normal(2048, 2048))
    path, saved, versions = ref.save(proto), ref.folder / "a.kiln", []
    for flag in ("--fp16", "--bf16"):
        ref("compile", path, flag, "-o", saved)
        versions.append(saved.read_bytes())
    random, interrupted = np.random.default_rng(0), 0
    for turn in range(100):
        flag = ("--fp16", "--bf16")[turn % 2]
        with subprocess.Popen([ref.binary, "compile", path, "--ref", flag, "-o", saved]) as process:
            while process.poll() is None and not any(ref.folder.glob("*.part")):
                pass
            time.sleep(random.exponential(0.01))
            process.kill()
        assert saved.read_bytes() in versions
        for draft in ref.folder.glob("*.part"):
            interrupted += 1
            draft.unlink()
    assert interrupted > 10


def test_a_full_disk_leaves_the_earlier_file_and_no_draft(ref, saved):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    before, line = saved.read_bytes(), [ref.binary, "compile", BERT, "--ref", "-o", saved]
    result = subprocess.run(line, preexec_fn=limit_files, capture_output=True, check=False)
    assert (result.returncode, b"cannot write" in result.stderr) == (3, True)
    assert (saved.read_bytes(), list(ref.folder.glob("*.part"))) == (before, [])


def test_a_file_of_version_1_opens(engine):
    """It was saved for gpu on an H100, with --fp16 and --fix-dim width=8."""
    folder = ROOT / "tests/saved/version-1"
    path, inputs = folder / "program.kiln", read_tensors(folder, "input")
    assert any(name.startswith("kernels/") for name in sections_of(path.read_bytes()))
    np.testing.assert_allclose(
        engine.run(path, inputs)[0], read_tensors(folder, "output")[0], atol=2e-3
    )
    assert engine.command("params", path).stdout == "x: float32 [batch, 8]\n"
    if engine.target != "emulated":
        assert "saved for gpu" in engine.command("run", path, status=3, env=NO_GPU).stderr
