"""The server's embeddings and reranking, on small models whose answers ONNX Runtime gives."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from harness import CASES, normal, token_inputs
from onnx import helper, numpy_helper
from servers import (
    BERT,
    CLS,
    LLAMA,
    SEP,
    failure_of,
    hidden_states,
    mean_embedding,
    message,
    serving,
    session_of,
    tensors_in,
    text_of,
    unit,
    words,
    write_folder,
)

pytestmark = pytest.mark.targets("cpu", "gpu")
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = [words(length) for length in (9, 1, 62, 0, 30, 9, 17)]


def assert_near(got, want):
    np.testing.assert_allclose(got, want, atol=2e-5)


def modules(*kinds):
    return [
        {
            "type": f"sentence_transformers.models.{kind}",
            "path": f"{number}_{kind}" if number else "",
        }
        for number, kind in enumerate(["Transformer", *kinds])
    ]


def with_output(path, node, shape, **weights):
    """The model, with this node's result as its only output."""
    proto = onnx.load(path)
    proto.graph.node.append(node)
    proto.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    del proto.graph.output[:]
    output = helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, shape)
    proto.graph.output.append(output)
    return proto


def test_openais_client_embeds(target, tmp_path):
    import openai

    want = np.array([*map(mean_embedding, TEXTS)])
    with serving(write_folder(tmp_path / "small.v1", BERT), f"--{target}") as server:
        client = server.openai()
        assert [model.id for model in client.models.list()] == ["small.v1"]
        assert client.models.retrieve("small.v1").object == "model"

        def embed(inputs, model="small.v1", **fields):
            answer = client.embeddings.create(model=model, input=inputs, **fields)
            assert [entry.index for entry in answer.data] == list(range(len(answer.data)))
            return [entry.embedding for entry in answer.data], answer.usage.total_tokens

        for fields in ({}, {"encoding_format": "float", "user": "me"}):
            vectors, tokens = embed([*map(text_of, TEXTS)], **fields)
            assert_near(vectors, want)
            assert tokens == sum(len(text) + 2 for text in TEXTS)
        assert_near(embed(text_of(TEXTS[0]), dimensions=5)[0], unit(want[:1, :5]))
        assert_near(embed([CLS, *TEXTS[0], SEP])[0], want[:1])
        assert_near(embed([[CLS, *text, SEP] for text in TEXTS])[0], want)
        with pytest.raises(openai.BadRequestError, match=r"65 tokens.* 64") as error:
            embed(text_of(words(63)))
        assert (error.value.code, error.value.param) == ("context_length_exceeded", "input")
        with pytest.raises(openai.NotFoundError, match=r"small\.v1"):
            embed("w9", model="large")


def test_bad_requests_and_truncation(target, tmp_path):
    with serving(write_folder(tmp_path, BERT), f"--{target}", "--max-inputs", 8) as server:
        for fields, cause in [
            ({"input": None}, "'input' is required"),
            ({"input": []}, "must not be empty"),
            ({"input": 3}, "a string or a list"),
            ({"input": ["w9", [9]]}, "a list of either"),
            ({"input": [[9], []]}, "a list of either"),
            ({"input": [9, True]}, "a list of either"),
            ({"input": [9, 128]}, "outside the vocabulary"),
            ({"input": [-1]}, "outside the vocabulary"),
            ({"input": [9] * 65}, "65 tokens"),
            ({"input": ["w9", "w9 " * 10**6]}, "input[1] has at least"),
            ({"input": " " * 10**6}, "characters"),
            ({"input": "\ud800"}, "not valid JSON"),
            ({"dimensions": 65}, "at most 64"),
            ({"dimensions": True}, "a whole number"),
            ({"encoding_format": "int8"}, "base64"),
            ({"prompt_name": "query"}, "'prompt_name'"),
            ({"normalize": False}, "'normalize' is not supported"),
        ]:
            assert cause in server.refusal(EMBEDDINGS, {"input": "w9"} | fields)["message"]
        assert "may have 8" in server.refusal(EMBEDDINGS, {"input": ["w9"] * 9}, 413)["message"]
        assert server.ask("GET", EMBEDDINGS)[1]["error"]["type"] == "invalid_request_error"
        long = words(100)
        got = server.embed([text_of(long), text_of(long) + " w9" * 10**6], truncate=True)
        assert_near(got, [mean_embedding(long[:62])] * 2)
        answer = server.post(EMBEDDINGS, {"input": text_of(TEXTS[0]), "encoding_format": "base64"})
        got = np.frombuffer(base64.b64decode(answer["data"][0]["embedding"]), "<f4")
        assert_near(got, mean_embedding(TEXTS[0]))
        # The model's own tensors are there too.
        inputs = token_inputs(2, 5)
        got = tensors_in(server.post(f"/v2/models/{tmp_path.name}/infer", message(inputs)))
        np.testing.assert_allclose(got[1], session_of(BERT)([*inputs.values()])[1], atol=1e-4)


POOLINGS = {
    "cls": lambda x, first: x[first],
    "max": lambda x, first: x[first:].max(0),
    "mean": lambda x, first: x[first:].mean(0),
    "mean_sqrt_len_tokens": lambda x, first: x[first:].sum(0) / np.sqrt(len(x) - first),
    "weightedmean": lambda x, first: np.average(x[first:], 0, np.arange(first, len(x)) + 1),
    "lasttoken": lambda x, first: x[-1],
}


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_after_a_prompt(target, tmp_path, include_prompt):
    files = {
        "modules": modules("Pooling"),
        "1_Pooling/config": {"pooling_mode": [*POOLINGS], "include_prompt": include_prompt},
        "config_sentence_transformers": {
            "prompts": {"query": "W10 W11 ", "document": "W12 "},
            "default_prompt_name": "document",
        },
        "sentence_bert_config": {"do_lower_case": True, "max_seq_length": 40},
    }
    with serving(write_folder(tmp_path, BERT, **files), f"--{target}") as server:
        for name, prompt in (("query", [10, 11]), (None, [12])):
            first = 0 if include_prompt else 1 + len(prompt)
            states = [hidden_states((prompt + text)[:38]) for text in TEXTS]
            want = [np.hstack([pool(x, first) for pool in POOLINGS.values()]) for x in states]
            got = server.embed([*map(text_of, TEXTS)], prompt_name=name, truncate=True)
            assert_near(got, unit(np.array(want)))
        assert "joins" not in server.log()


def test_the_modules_after_pooling(target, tmp_path):
    from safetensors.numpy import save_file

    files = {
        "modules": modules("Pooling", "Normalize", "Dense", "LayerNorm"),
        "1_Pooling/config": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        "3_Dense/config": {"activation_function": "torch.nn.modules.activation.Tanh"},
        "4_LayerNorm/config": {},
    }
    write_folder(tmp_path, BERT, **files)
    assert "3_Dense/model.safetensors, which is missing" in failure_of(tmp_path, f"--{target}")
    weight, bias, scale = normal(24, 64), normal(24), normal(24, seed=1)
    save_file(
        {"linear.weight": weight, "linear.bias": bias}, tmp_path / "3_Dense/model.safetensors"
    )
    save_file({"norm.weight": scale, "norm.bias": bias}, tmp_path / "4_LayerNorm/model.safetensors")
    x = np.tanh(unit(np.array([hidden_states(text)[0] for text in TEXTS])) @ weight.T + bias)
    x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale + bias
    with serving(tmp_path, f"--{target}") as server:
        assert_near(server.embed([*map(text_of, TEXTS)]), unit(x))


def test_a_module_that_is_not_followed_is_refused(target, tmp_path):
    write_folder(tmp_path, BERT, modules=modules("SpladePooling"))
    assert "'SpladePooling' is not supported" in failure_of(tmp_path, f"--{target}")
    with serving(tmp_path / "onnx/model.onnx", f"--{target}") as server:
        assert server.post("/v2/models/model/infer", message(token_inputs(1, 3)))["outputs"]
        assert "takes only tensors" in server.log()


def test_an_embedder_that_was_exported_as_a_decoder(target, tmp_path):
    node = helper.make_node("Identity", ["logits"], ["last_hidden_state"])
    proto = with_output(LLAMA, node, ["batch", "sequence", 128])
    files = {"1_Pooling/config": {"pooling_mode_lasttoken": True}, "generation_config": {}}

    def last_state(text):
        ids, past = np.int64([text]), np.zeros((1, 2, 0, 16), np.float32)
        inputs = [ids, np.ones_like(ids), np.arange(len(text))[None], *[past] * 4]
        return unit(session_of(LLAMA)(inputs)[0][0, -1])

    texts = [text for text in TEXTS if text]
    with serving(write_folder(tmp_path, proto, False, **files), f"--{target}") as server:
        assert_near(server.embed([*map(text_of, texts)]), [*map(last_state, texts)])
        assert "no tokens" in server.refusal(EMBEDDINGS, {"input": ""})["message"]
        assert "joins" not in server.log()


def test_texts_are_not_joined_or_padded_where_that_would_change_them(target, tmp_path):
    node = helper.make_node("Gather", ["last_hidden_state", "last"], ["sentence_embedding"], axis=1)
    last = write_folder(
        tmp_path / "last", with_output(BERT, node, ["batch", 64], last=np.array(-1))
    )
    quantised = write_folder(tmp_path / "quantised", CASES / "quantised/bert_dynq/model.onnx")
    texts = [*map(text_of, TEXTS)]
    with serving(last, quantised, f"--{target}") as server:
        want = [unit(hidden_states(text)[-1]) for text in TEXTS]
        assert_near(server.embed(texts, model="last"), want)
        alone = [server.embed(text, model="quantised")[0] for text in texts]
        np.testing.assert_array_equal(server.embed(texts, model="quantised"), alone)
        assert "last joins only texts of equal lengths" in server.log()
        assert "quantised joins no texts" in server.log()
        assert "'model' must name" in server.refusal(EMBEDDINGS, {"input": "w9"})["message"]


def test_reranking(target, tmp_path):
    weights = normal(64, 1) / 8
    node = helper.make_node("MatMul", ["pooler_output", "head"], ["logits"])
    folder = write_folder(tmp_path / "ranker", with_output(BERT, node, ["batch", 1], head=weights))
    query, documents = words(5), [text for text in TEXTS if len(text) < 50]

    def score(first, second):
        ids = np.int64([[CLS, *first, SEP, *second, SEP]])
        types = np.int64(np.arange(ids.size) > len(first) + 1)[None]
        logit = session_of(BERT)([ids, np.ones_like(ids), types])[1] @ weights
        return pytest.approx(1 / (1 + np.exp(-logit.item())), abs=1e-5)

    with serving(folder, write_folder(tmp_path / "embedder", BERT), f"--{target}") as server:

        def rerank(query, documents, **fields):
            request = {"query": text_of(query), "documents": [*map(text_of, documents)], **fields}
            return server.post(RERANK, request)["results"]

        results = rerank(query, documents, return_documents=True)
        scores = [result["relevance_score"] for result in results]
        assert (len(scores), scores) == (len(documents), sorted(scores, reverse=True))
        for result in results:
            assert result["relevance_score"] == score(query, documents[result["index"]])
            assert result["document"] == {"text": text_of(documents[result["index"]])}
        assert [x.keys() for x in rerank(query, documents, top_n=1)] == [
            {"index", "relevance_score"}
        ]
        long, longer = words(50), words(90)
        for first, fields, want in [
            (query, {"truncate": True}, score(query, longer[:56])),
            (long, {"truncate": True}, score(long[:30], longer[:31])),
            (query, {"max_tokens_per_doc": 4}, score(query, longer[:4])),
        ]:
            assert rerank(first, [longer], **fields)[0]["relevance_score"] == want
        for fields, cause in [
            (
                {"documents": ["w9", {"text": text_of(longer)}]},
                "documents[1], with the query, has 94",
            ),
            ({"documents": [3]}, "strings"),
            ({"max_chunks_per_doc": 3}, "'max_chunks_per_doc' is not supported"),
            ({"model": "embedder"}, "has no /v1/rerank"),
        ]:
            request = {"query": "w9", "documents": ["w9"]} | fields
            assert cause in server.refusal(RERANK, request)["message"]


def test_many_clients_get_their_own_answers(target, tmp_path):
    # The first takes several batches.
    requests = [[words(60, seed) for seed in range(400)]]
    requests += [[words(1 + (7 * i + k) % 60, i) for k in range(1 + i % 5)] for i in range(60)]
    with serving(write_folder(tmp_path, BERT), f"--{target}") as server:
        with ThreadPoolExecutor(16) as pool:
            answers = list(pool.map(lambda texts: server.embed([*map(text_of, texts)]), requests))
        for texts, got in zip(requests, answers, strict=True):
            assert_near(got, [*map(mean_embedding, texts)])
        label = f'{{model="{tmp_path.name}"}}'
        tokens = sum(len(text) + 2 for texts in requests for text in texts)
        assert server.metric(f"prompt_tokens_total{label}") == tokens
        assert server.metric(f"queue_seconds_count{label}") == len(requests)


@pytest.mark.parametrize("precision", ["--fp16", "--bf16"])
def test_sixteen_bits_still_batch(target, tmp_path, precision):
    with serving(write_folder(tmp_path, BERT), f"--{target}", precision) as server:
        got = server.embed([*map(text_of, TEXTS)])
        assert min(np.sum(got * [*map(mean_embedding, TEXTS)], 1)) > 0.999
        assert_near(np.linalg.norm(got, axis=1), 1)
        assert "joins" not in server.log()
