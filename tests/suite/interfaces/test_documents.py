"""The snippets of the manual, and the examples, against the package and the installed library."""

import os
import re
import runpy
import shlex
import sys

import numpy as np
import onnx
import pytest
from harness import ROOT, execute, minilm_path, model, onnxruntime_outputs


@pytest.fixture(scope="module")
def cosine():
    """Of the first two sentences of the examples, by ONNX Runtime."""
    ids = np.int64(
        [
            [101, 1037, 4937, 2003, 6680, 2006, 1996, 10682, 1012, 102],
            [101, 1996, 18401, 18996, 2015, 2006, 1996, 6411, 1012, 102],
        ]
    )
    a, b = onnxruntime_outputs(onnx.load(minilm_path()), [ids, 0 * ids + 1, 0 * ids])[0].sum(1)
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)


def snippets(page, language):
    found = re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )
    assert found
    return found


@pytest.fixture
def folder(tmp_path, bert_path):
    """With the files that the snippets name."""
    (tmp_path / "model.onnx").symlink_to(bert_path)
    onnx.save(model("(float[n] x) => (float[n] y) { y = example.Cube(x) }"), tmp_path / "cube.onnx")
    return tmp_path


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/from-migraphx.md", "docs/onnxruntime.md"]
)
def test_python_snippets(page, folder, target):
    usable = [text for text in snippets(page, "python") if target == "gpu" or "torch" not in text]
    script = "\n".join(usable).replace('get_target("gpu")', f'get_target("{target}")')
    assert execute(sys.executable, "-c", script, cwd=folder)


def test_c_and_cpp_snippets_build_with_pkg_config(prefix, folder):
    (package,) = prefix.rglob("graphkiln.pc")
    flags = shlex.split(execute("pkg-config", "--cflags", "--libs", package))
    printed = []
    for language, compiler in (("cpp", ["c++", "-std=c++17"]), ("c", ["cc", "-std=c99"])):
        for text in snippets("docs/cpp.md", language):
            (folder / f"main.{language}").write_text(text)
            execute(
                *compiler,
                "-Wall",
                "-Wextra",
                "-Wpedantic",
                "-Werror",
                f"main.{language}",
                *flags,
                cwd=folder,
            )
            printed.append(
                float(
                    execute(
                        "./a.out",
                        cwd=folder,
                        env=os.environ | {"LD_LIBRARY_PATH": str(package.parents[1])},
                    )
                )
            )
    in_half, cube, in_float = printed
    assert (in_half, cube) == (pytest.approx(in_float, abs=0.02), 27)


def test_the_library_exports_only_its_own_names(prefix):
    (library,) = prefix.rglob("libgraphkiln.so")
    names = [
        line.split(maxsplit=2)[2]
        for line in execute("nm", "-DC", "--defined-only", library).splitlines()
    ]
    assert "graphkiln_run" in names
    assert [
        name for name in names if not re.match(r"(\w+ (name )?for )?graphkiln(_|::)", name)
    ] == []
    assert not re.search("cuda|nvrtc|cublas", execute("readelf", "-d", library))


def test_the_examples_build_as_a_project_of_their_own(prefix, tmp_path, cosine):
    execute(
        "cmake", "-S", ROOT / "examples", "-B", tmp_path, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    execute("cmake", "--build", tmp_path)
    for name in ("embeddings-cpp", "embeddings-c"):
        assert float(execute(tmp_path / name, minilm_path()).split()[-1]) == pytest.approx(
            cosine, abs=1e-4
        )


def test_the_python_examples(cosine):
    assert f"1.00  {cosine:.2f}" in execute(sys.executable, ROOT / "examples/embeddings.py")
    assert execute(sys.executable, ROOT / "examples/custom_operator.py") == "[[1. 2. 2. 2. 3.]]\n"


@pytest.mark.slow
def test_the_picture_example_agrees_with_pytorch(tmp_path):
    image = pytest.importorskip("PIL.Image")
    import torch
    from transformers import AutoModelForImageClassification

    picture, example = tmp_path / "picture.png", ROOT / "examples/classify.py"
    image.effect_mandelbrot((320, 240), (-2, -1, 1, 1), 30).save(picture)
    share, label = execute(sys.executable, example, picture, cwd=tmp_path).split(maxsplit=1)

    definitions = runpy.run_path(example)
    model = AutoModelForImageClassification.from_pretrained(definitions["REPOSITORY"])
    shares = model(torch.tensor(definitions["pixels_of"](picture))).logits[0].softmax(0).detach()
    assert label.splitlines()[0] == model.config.id2label[int(shares.argmax())]
    assert float(share) == pytest.approx(float(shares.max()), abs=1e-3)
