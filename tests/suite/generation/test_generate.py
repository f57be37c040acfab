"""Each step of a generation has the logits of the whole text run again, with no cache."""

import json

import decoders
import numpy as np
import onnx
import pytest
from harness import CASES, IS_TURING, model, normal, read_tensors, relative_error

LLAMA = CASES / "models/llama_past_dynamo/model.onnx"
GPT2 = CASES / "models/gpt2_past_legacy/model.onnx"
RAGGED = [[5, 9, 14, 20, 3, 8, 11], [7], [6, 6, 21]]
# The likeliest after each token is the next one.
COUNTING = decoders.chain_decoder(np.roll(np.eye(8), 1, 1))


def words_for(prompts):
    return [word for prompt in prompts for word in ("--tokens", ",".join(map(str, prompt)))]


def generate(engine, proto, prompts, *flags):
    """The report, with the logits [steps, rows, vocabulary] and the messages."""
    words = [engine.save(proto), *words_for(prompts), "--json", "--outputs", engine.folder, *flags]
    result = engine("generate", *words)
    logits = read_tensors(engine.folder, "output")[0]
    return json.loads(result.stdout) | {"logits": logits, "messages": result.stderr}


def tokens_of(engine, proto, prompts, *flags):
    printed = engine("generate", engine.save(proto), *words_for(prompts), *flags).stdout
    return [list(map(int, line.split())) for line in printed.splitlines()]


def check_steps(report, prompts, logits_for, error=2e-5):
    for row, (prompt, tokens) in enumerate(zip(prompts, report["tokens"], strict=True)):
        got = report["logits"][: len(tokens), row]
        assert tokens == got.argmax(1).tolist()
        for step, logits in enumerate(got):
            assert relative_error(logits, logits_for(prompt + tokens[:step])) < error, (row, step)


@pytest.mark.parametrize(
    "name", ["gpt2_past_dynamo", "gpt2_past_legacy", "llama_past_dynamo", "llama_past_opset23"]
)
def test_a_ragged_batch_up_to_the_last_free_position(engine, name):
    path = CASES / "models" / name / "model.onnx"
    report = generate(engine, path, RAGGED, "--capacity", 13)
    assert report["endings"] == ["capacity"] * 3
    assert [len(row) for row in report["tokens"]] == [7, 13, 11]
    assert report["logits"].shape == (13, 3, 128)
    check_steps(report, RAGGED, decoders.without_cache(onnx.load(path)))


@pytest.mark.parametrize("form", ["grouped", "stacked"])
def test_the_caches_of_attention_operators(engine, form):
    proto = getattr(decoders, f"{form}_decoder")()
    check_steps(generate(engine, proto, RAGGED, "-n", 8), RAGGED, decoders.without_cache(proto))


@pytest.mark.parametrize(
    "flags", [[], ["--disable-pass", "recognise_attention"]], ids=["fused", "apart"]
)
@pytest.mark.parametrize("mask", decoders.MASKS)
def test_masks_that_follow_from_the_length_of_the_past(engine, mask, flags):
    proto, prompts = decoders.masked_decoder(mask), [[4, 9, 2], [1, 17]]
    check_steps(
        generate(engine, proto, prompts, "-n", 5, *flags), prompts, decoders.without_cache(proto)
    )


@pytest.mark.parametrize(
    ("heads", "groups", "size", "window"),
    [(6, 2, 64, -1), (2, 2, 128, 70), (4, 1, 256, -1), (72, 1, 16, 9)],
)
@pytest.mark.slow("ref", "emulated")
@pytest.mark.parametrize(("flags", "error"), [([], 1e-4), (["--fp16"], 0.01)], ids=["fp32", "fp16"])
def test_attention_across_pages(engine, heads, groups, size, window, flags, error):
    proto = decoders.grouped_decoder(heads, groups, size, window)
    for lengths in ([130], [62, 3, 127]):
        prompts = [np.random.default_rng(n).integers(24, size=n).tolist() for n in lengths]
        report = generate(engine, proto, prompts, "-n", 4, *flags)
        check_steps(report, prompts, decoders.without_cache(proto), error)


@pytest.mark.targets("emulated", "gpu")
def test_more_heads_than_one_wave_of_full_ctas_takes(engine):
    """An H100 then runs them in CTAs of three warps."""
    proto = decoders.grouped_decoder(8, 8, 16, -1)
    prompts = [np.random.default_rng(n).integers(24, size=n).tolist() for n in [2] * 50 + [61, 110]]
    report = generate(engine, proto, prompts, "-n", 4, "--fp16", "--stop-tokens", "")
    check_steps(report, prompts, decoders.without_cache(proto), 0.01)


def test_heads_of_less_than_16_bytes(engine):
    proto, prompts = decoders.stacked_decoder(heads=8), [[*range(23)] * 3, [4]]
    check_steps(generate(engine, proto, prompts, "-n", 3), prompts, decoders.without_cache(proto))


@pytest.mark.targets("cpu", "gpu")
def test_a_long_prompt_goes_in_chunks(engine):
    prompts = [np.random.default_rng(n).integers(128, size=n).tolist() for n in (2100, 400)]
    check_steps(
        generate(engine, LLAMA, prompts, "-n", 3),
        prompts,
        decoders.without_cache(onnx.load(LLAMA)),
        1e-4,
    )


@pytest.mark.targets("cpu", "emulated", "gpu")
@pytest.mark.parametrize(
    ("flag", "error"),
    [("--fp16", 0.01), ("--bf16", 0.08), ("--int4-weights", 0.5), ("--int4-weights --fp16", 0.5)],
)
def test_lower_precision(engine, flag, error):
    logits_for = decoders.without_cache(onnx.load(LLAMA))
    for prompts in (RAGGED, RAGGED * 3):
        report = generate(engine, LLAMA, prompts, "-n", 4, *flag.split())
        check_steps(report, prompts, logits_for, error)


def test_an_encoder_decoder_as_optimum_merges_it(engine, tmp_path):
    logits_for = decoders.write_encoder_decoder(tmp_path / "export")
    report = generate(engine, tmp_path / "export", RAGGED, "-n", 6)
    for row, prompt in enumerate(RAGGED):
        own = {
            "tokens": report["tokens"][row : row + 1],
            "logits": report["logits"][:, row : row + 1],
        }
        check_steps(own, [[3]], lambda text, prompt=prompt: logits_for(prompt, text))


def test_steps_in_a_row_give_what_single_ones_do(engine):
    assert (
        tokens_of(engine, LLAMA, RAGGED, "-n", 20)
        == generate(engine, LLAMA, RAGGED, "-n", 20)["tokens"]
    )


def test_a_table_of_positions_is_the_capacity(engine):
    result = engine("generate", GPT2, *words_for([range(60)]), "--json")
    assert [len(row) for row in json.loads(result.stdout)["tokens"]] == [5]
    assert "reached the capacity, 64 tokens" in result.stderr


def test_stop_tokens(engine):
    path = engine.save(COUNTING)
    assert tokens_of(engine, path, [[0], [3]], "-n", 5) == [[1, 2, 3, 4, 5], [4, 5, 6, 7, 0]]
    config = {"eos_token_id": [2, 6], "suppress_tokens": []}
    path.with_name("generation_config.json").write_text(
        "\ufeff" + json.dumps(config, indent=1), newline="\r\n"
    )
    report = generate(engine, path.parent, [[0], [3], [6]], "-n", 3)
    assert (report["tokens"], report["endings"]) == (
        [[1, 2], [4, 5, 6], [7, 0, 1]],
        ["stop", "stop", "length"],
    )
    assert tokens_of(engine, path, [[0]], "--stop-tokens", 4, 7) == [[1, 2, 3, 4]]
    assert tokens_of(engine, path, [[0]], "--stop-tokens", "", "-n", 7) == [[1, 2, 3, 4, 5, 6, 7]]


def test_suppressed_tokens(engine):
    path = engine.save(decoders.chain_decoder([[0, 1, 2, 3]] * 4))
    path.with_name("config.json").write_text(
        '{"suppress_tokens": [3], "begin_suppress_tokens": [2]}'
    )
    assert tokens_of(engine, path, [[0]], "-n", 3) == [[1, 2, 2]]


def test_a_repetition_penalty_weakens_both_signs(engine):
    proto = decoders.chain_decoder([[4, 3, 2.5, -1, -9]] * 4 + [[-1, -1.5, -5, -5, -5]])
    assert tokens_of(engine, proto, [[1], [4]], "-n", 4, "--repetition-penalty", 2) == [
        [0, 2, 0, 0],
        [0, 1, 2, 0],
    ]
    assert tokens_of(engine, proto, [[0, 4]], "-n", 1, "--repetition-penalty", 2) == [[1]]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 8, 1), (0.6, 8, 1), (1.5, 4, 1), (1, 8, 0.8), (2, 5, 0.7)],
)
def test_the_frequencies_of_drawn_tokens(engine, temperature, top_k, top_p):
    logits = np.float32([0.3, -1, 1.2, 0, -0.4, 0.8, -2, 0.5])
    order = np.argsort(-logits)[:top_k]
    shares = np.exp(logits[order] / temperature)
    kept = np.cumsum(shares) - shares < top_p * shares.sum()
    order, shares = order[kept], shares[kept] / shares[kept].sum()
    flags = ["--temperature", temperature, "--top-k", top_k, "--top-p", top_p, "--seed", 7]
    tokens = np.int64(
        tokens_of(engine, decoders.chain_decoder([logits] * 8), [[0]] * 100, "-n", 60, *flags)
    )
    assert set(tokens.flat) == set(order)
    # Pairs of neighbours, in a row and in a step, show whether the draws are independent too.
    for first, second in [(tokens[:, ::2], tokens[:, 1::2]), (tokens[::2], tokens[1::2])]:
        counts = np.bincount((8 * first + second).flat, minlength=64).reshape(8, 8)[order][:, order]
        expected, freedom = np.outer(shares, shares) * first.size, counts.size - 1
        # Chi-squared passes this once in 1,000, by Wilson and Hilferty's approximation.
        limit = freedom * (1 - 2 / 9 / freedom + 3.09 * (2 / 9 / freedom) ** 0.5) ** 3
        assert ((counts - expected) ** 2 / expected).sum() < limit


@pytest.mark.parametrize(
    "flags",
    [
        ["--temperature", 1],
        ["--temperature", 3, "--top-k", 700],
        ["--top-k", 40, "--top-p", 0.8, "--repetition-penalty", 1.5],
        ["--set", "min_p=0.05"],
    ],
)
def test_a_large_vocabulary_with_ties_is_sampled_as_on_ref(engine, ref, flags):
    logits = np.round(4 * normal(1, 4200)) / 2
    logits[0, ::7] = -np.inf
    proto = model(
        """(int64[b, s] input_ids, float[b, p, 1] past) => (logits, present) {
        x = Gather(table, input_ids)
        present = Concat <axis = 1> (past, x)
        logits = Add(x, row) }""",
        table=np.zeros((4200, 1), np.float32),
        row=logits,
    )
    got, want = (tokens_of(x, proto, [[1]], "-n", 12, "--seed", 3, *flags) for x in (engine, ref))
    assert got == want
    assert len(set(got[0])) > 3
    assert np.isfinite(logits[0, got[0]]).all()


def test_min_p(engine):
    proto = decoders.chain_decoder([np.log([0.5, 0.3, 0.14, 0.06])] * 4)
    assert set(tokens_of(engine, proto, [[0]], "-n", 99, "--set", "min_p=0.25")[0]) == {0, 1, 2}


def test_log_probabilities_are_the_models_own(engine):
    shares = np.float32([0.1, 0.6, 0.05, 0.25])
    proto = decoders.chain_decoder([np.log(shares) + 3] * 4)
    report = generate(engine, proto, [[0]], "-n", 2, "--logprobs", 2, "--set", "suppress_tokens=1")
    assert report["tokens"] == [[3, 3]]
    np.testing.assert_allclose(report["logprobs"], np.log([[0.25] * 2]), 1e-5)
    np.testing.assert_allclose(report["top_logprobs"][0][1], [[1, -0.5108], [3, -1.3863]], 1e-4)


def best_beam(logits_for, prompt, width, steps):
    beams = [(0, [])]
    for _ in range(steps):
        longer = []
        for score, tokens in beams:
            logits = logits_for(prompt + tokens)
            scores = score + logits - np.logaddexp.reduce(logits)
            longer += [(x, [*tokens, token]) for token, x in enumerate(scores)]
        beams = sorted(longer, reverse=True)[:width]
    return beams[0][1]


def test_beams_that_share_pages_find_what_a_search_without_a_cache_does(engine):
    prompt = list(range(2, 63))
    want = best_beam(decoders.without_cache(onnx.load(LLAMA)), prompt, 3, 6)
    assert tokens_of(engine, LLAMA, [prompt, [7]], "-n", 6, "--set", "num_beams=3")[0] == want


@pytest.mark.parametrize("flags", [[], ["--top-k", 2, "--temperature", 0.01, "--seed", 1]])
def test_prompt_lookup_changes_no_token(engine, flags):
    """The text is a loop of the model's own, with a change that makes some drafts fail."""
    (own,) = tokens_of(engine, LLAMA, [[5]], "-n", 30)
    prompts = [[5, *own[:20], 9, *own[20:], 5, *own[:6]], own * 2]
    words = [LLAMA, prompts, "-n", 30, "--repetition-penalty", 1.001, *flags]
    plain = tokens_of(engine, *words, "--set", "prompt_lookup_num_tokens=0")
    assert tokens_of(engine, *words) == plain
    counted = tokens_of(engine, COUNTING, [[*range(8), 0, 1, 2, 3, 7, 0, 1, 2]], "-n", 70)
    assert counted == [[token % 8 for token in range(3, 73)]]


def test_perf_of_a_step(engine):
    words = ["perf", LLAMA, "--decode", 100, "--batch", 3, "-n", 1, "--json"]
    names = [kernel["name"] for kernel in json.loads(engine(*words).stdout)["kernels"]]
    assert "sample" in names
    assert engine.target == "ref" or IS_TURING or "attention" in names


def test_a_seed_draws_the_same_tokens_on_every_target(engine, ref):
    proto = decoders.chain_decoder(normal(8, 8))
    drawn = [
        tokens_of(x, proto, [[1]], "-n", 30, "--top-p", 0.95, "--seed", seed)
        for x, seed in [(engine, 1), (ref, 1), (engine, 2)]
    ]
    assert drawn[0] == drawn[1] != drawn[2]


def test_without_a_seed_each_call_draws_other_tokens(engine):
    proto, flags = decoders.chain_decoder(np.zeros((8, 8))), ["-n", 30, "--temperature", 1]
    assert tokens_of(engine, proto, [[1]], *flags) != tokens_of(engine, proto, [[1]], *flags)


def test_a_cache_that_drops_entries_ends_the_text_there(engine):
    proto = model(
        """(int64[b, s] input_ids, float[b, p, 4] past) => (logits, present) {
        x = Gather(table, input_ids)
        all = Concat <axis = 1> (past, x)
        present = Slice(all, start, end, axes)
        logits = ReduceSum(all, axes) }""",
        table=normal(4, 4),
        start=np.int64([-3]),
        end=np.int64([2**62]),
        axes=np.int64([1]),
    )
    report = generate(engine, proto, [[1]], "-n", 9)
    assert (len(report["tokens"][0]), report["endings"]) == (4, ["capacity"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "give --prompt or --tokens"),
        (["--tokens", ""], "a prompt is empty"),
        (["--prompt", ""], "a prompt is empty"),
        (["--prompt", "Hello"], "pip install 'graphkiln[text]'"),
        (["--tokens", "5,six"], "whole numbers, found 'six'"),
        (["--tokens", 5, 128], "the token 128 is outside the vocabulary, which goes from 0 to 127"),
        (["--tokens", -1], "outside the vocabulary"),
        (["--tokens", 1, 2, 3, "--capacity", 2], "the prompt has 3 tokens, and the capacity is 2"),
        (["--tokens", *[1] * 65], "the capacity is 64"),
        (["--tokens", 1, "--capacity", 65], "at most 64"),
        (["--tokens", 1, "-n", 0], "at least 1"),
        (["--tokens", 1, "--temperature", -1], "at least zero"),
        (["--tokens", 1, "--top-p", 1.5], "at most 1"),
        (["--tokens", 1, "--top-k", 0], "at least 1"),
        (["--tokens", 1, "--repetition-penalty", 0], "positive"),
        (["--tokens", 1, "--logprobs", -1], "at least 0"),
        (["--tokens", 1, "--stop", "x"], "'stop_strings' needs text"),
    ],
)
def test_a_bad_request(ref, words, cause):
    assert cause in ref("generate", GPT2, *words, status=2).stderr


def test_a_model_that_cannot_generate(ref, tmp_path):
    def refusal(path, *prompts):
        return ref("generate", ref.save(path), *words_for(prompts or [[1]]), status=2).stderr

    assert "looked for past inputs that are concatenated" in refusal(
        CASES / "models/gpt2_dynamo/model.onnx"
    )
    assert "looked for input_ids" in refusal(model("(float[n] x) => (y) { y = Relu(x) }"))
    assert "holds none of" in refusal(tmp_path)
    path = ref.save(COUNTING)
    path.with_name("config.json").write_text('{"eos_token_id": "</s>"}')
    assert "config.json: 'eos_token_id' must hold whole numbers" in refusal(path)
    whisper = '{"no_timestamps_token_id": 1, "task_to_id": {"transcribe": 1e99}}'
    path.with_name("config.json").write_text(whisper)
    assert "'task_to_id' must hold whole numbers" in refusal(path)


@pytest.mark.targets("gpu")
def test_compute_sanitizer_is_clean(engine):
    engine.sanitize(
        "memcheck",
        "generate",
        LLAMA,
        *words_for(RAGGED),
        "-n",
        12,
        "--fp16",
        "--top-p",
        0.9,
        "--repetition-penalty",
        1.2,
    )


def test_the_cache_grows_as_it_is_needed_and_keeps_to_the_memory_limit(engine):
    proto = decoders.chain_decoder(np.roll(np.eye(128), 1, 1))
    words = ["generate", engine.save(proto), "--tokens", 0, "--json", "-n"]
    peak = json.loads(engine(*words, 10**5, "--stop-tokens", 3).stdout)["peak_bytes"]
    assert peak < 10**6
    refusal = engine(*words, 10**5, "--memory-limit", 10**6, status=2).stderr
    assert "a KV cache of 100000 tokens, which takes 51249152 bytes" in refusal
