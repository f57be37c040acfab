"""Published models give sentence-transformers' embeddings and scores through the server."""

import shutil

import numpy as np
import pytest
from servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.targets("cpu"), pytest.mark.filterwarnings("ignore")]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "A cat is asleep on the sofa.",
    "",
    "  Die Zentralbank erhöht die Zinsen. 中央银行 🔥\n",
    "A text may hold [SEP] or [CLS].",
    "Kilns fire clay at over a thousand degrees, and then cool for a day. " * 60,
]


def export(library_model, folder):
    """As on the hub, the graph ends before sentence-transformers' modules."""
    import torch

    inner = library_model[0].auto_model
    sample = dict(library_model.tokenizer(["a b c", "d"], padding=True, return_tensors="pt"))
    output = next(iter(inner(**sample)))

    class Positional(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = inner

        def forward(self, *inputs):
            return self.model(**dict(zip(sample, inputs, strict=True)))[0]

    (folder / "onnx").mkdir()
    torch.onnx.export(
        Positional().eval(),
        tuple(sample.values()),
        folder / "onnx/model.onnx",
        input_names=list(sample),
        output_names=[output],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in sample},
        dynamo=False,
    )


@pytest.fixture
def folder(tmp_path):
    """Each export takes up to half a gigabyte, and pytest keeps the folders of its last runs."""
    yield tmp_path / "model"
    shutil.rmtree(tmp_path / "model")


def download(name, folder):
    from huggingface_hub import snapshot_download

    settings = snapshot_download(name, allow_patterns=["*.json", "[0-9]*/*.safetensors"])
    shutil.copytree(settings, folder, ignore=shutil.ignore_patterns("onnx"))


def check_embeddings(library_model, *words):
    want = library_model.encode(TEXTS, normalize_embeddings=True)
    with serving(*words, "--name", "model") as server:
        create = server.openai().embeddings.create
        answer = create(model="model", input=TEXTS, extra_body={"truncate": True})
        assert "joins" not in server.log()
    np.testing.assert_allclose([entry.embedding for entry in answer.data], want, atol=2e-5)


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/distiluse-base-multilingual-cased-v2",  # It has a Dense layer.
    ],
)
def test_an_embedder(target, folder, name):
    from sentence_transformers import SentenceTransformer

    library_model = SentenceTransformer(name)
    download(name, folder)
    export(library_model, folder)
    check_embeddings(library_model, folder, f"--{target}")


def test_an_embedder_by_its_name(target):
    """This copy has none of sentence-transformers' files."""
    from sentence_transformers import SentenceTransformer

    library_model = SentenceTransformer(MINILM)
    library_model.max_seq_length = 512
    check_embeddings(library_model, "hf://Xenova/all-MiniLM-L6-v2", f"--{target}")


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_module_as_the_library_saves_it(target, folder, include_prompt):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    layers = [
        modules.Transformer(MINILM, max_seq_length=100),
        modules.Pooling(384, modules.Pooling.POOLING_MODES, include_prompt),
        modules.LayerNorm(6 * 384),
        modules.Dense(6 * 384, 96, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dropout(),
        modules.Dense(96, 96, bias=False, activation_function=torch.nn.SiLU(), use_residual=True),
    ]
    library_model = SentenceTransformer(
        modules=layers,
        prompts={"query": "Find this: "},
        default_prompt_name="query",
        truncate_dim=80,
    )
    library_model.save(str(folder), create_model_card=False)
    export(library_model, folder)
    check_embeddings(library_model, folder, f"--{target}")


@pytest.mark.parametrize("is_saved_again", [False, True])
def test_a_reranker(target, folder, is_saved_again):
    import torch
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    if is_saved_again:
        library_model = CrossEncoder(name, activation_fn=torch.nn.Sigmoid())
        library_model.save(str(folder), create_model_card=False)
    else:
        library_model = CrossEncoder(name)
        download(name, folder)
    export(library_model, folder)
    documents = [text for text in TEXTS if text]
    with serving(folder, f"--{target}") as server:
        for query in ("Where is the cat?", "How hot is a kiln? " * 70):
            request = {"query": query, "documents": documents, "truncate": True}
            got = server.post("/v1/rerank", request)["results"]
            assert [(x["index"], x["relevance_score"]) for x in got] == [
                (x["corpus_id"], pytest.approx(x["score"], abs=1e-4))
                for x in library_model.rank(query, documents)
            ]
