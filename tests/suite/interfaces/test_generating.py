import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import decoders
import graphkiln
import numpy as np
import onnx
import pytest
from harness import CASES, execute, model, normal
from test_documents import snippets

LLAMA = CASES / "models/llama_past_dynamo/model.onnx"


@pytest.fixture
def speaker(tmp_path):
    """It counts through its vocabulary, in which one character takes two tokens."""
    import tokenizers

    words = ["<s>", "▁a", "▁caf", "<0xC3>", "<0xA9>", "▁here", "</s>"]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: i for i, x in enumerate(words)}, "<s>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    onnx.save(decoders.chain_decoder(np.roll(np.eye(7), 1, 1)), tmp_path / "model.onnx")
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": 6}))
    return tmp_path


def ids(*arguments, **options):
    return [token.id for token in graphkiln.generate(*arguments, **options)]


def test_text_comes_in_whole_characters(speaker, target):
    tokens = list(graphkiln.generate(graphkiln.Generator(speaker, target=target), "a"))
    assert [token.text for token in tokens] == [" caf", "", "é", " here", ""]
    assert tokens[-2:] == [graphkiln.Token(0, 5, " here", None), graphkiln.Token(0, 6, "", "stop")]


@pytest.mark.parametrize(
    ("stop", "texts", "ending"),
    [
        ("fé h", [" ca", "", "", ""], "stop"),
        (["here!", "zebra"], [" caf", "", "é", " ", "here"], "stop"),
        (["é", "af"], [" c"], "stop"),
    ],
)
def test_stop_strings(speaker, stop, texts, ending):
    stream = graphkiln.generate(graphkiln.Generator(speaker, target="ref"), "a", stop=stop)
    tokens = list(stream)
    assert ([token.text for token in tokens], tokens[-1].ending) == (texts, ending)
    assert (stream.usage.prompt_tokens, stream.usage.completion_tokens) == (1, len(texts))


def test_a_chat_goes_through_the_folders_template(speaker):
    def with_template(template):
        settings = {"chat_template": template, "bos_token": {"content": "a"}}
        (speaker / "tokenizer_config.json").write_text(json.dumps(settings))
        return graphkiln.Generator(speaker, target="ref")

    chat = [{"role": "user", "content": "{{ 1 / 0 }}"}, {"role": "user", "content": "here"}]
    generator = with_template(
        "{{ bos_token }} {{ messages[-1].content }}{% if add_generation_prompt %} caf{% endif %}"
    )
    assert generator.has_chat_template
    assert ids(generator, messages=chat) == [3, 4, 5, 6]
    assert ids(generator, messages=chat, template_variables={"add_generation_prompt": False}) == [6]
    assert graphkiln.generate(generator, messages=[chat, chat]).usage.prompt_tokens == 6
    for template, cause in [
        (None, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{% if %}", "the chat template fails"),
    ]:
        with pytest.raises(graphkiln.InputError, match=cause):
            graphkiln.generate(with_template(template), messages=chat)
    with pytest.raises(graphkiln.InputError, match="list of dicts"):
        graphkiln.generate(generator, messages="hello")


def test_a_cancelled_stream_ends(target):
    with graphkiln.generate(graphkiln.Generator(LLAMA, target=target), [1], capacity=99) as stream:
        next(stream)
    assert (list(stream), stream.usage.completion_tokens) == ([], 1)


def test_the_command_takes_and_prints_text(speaker, target):
    command = [sys.executable, "-m", "graphkiln", "generate", f"--{target}", speaker]
    assert execute(*command, "--prompt", "a") == " café here\n"
    assert (
        execute(*command, "--prompt", "a caf", "--prompt", "here a", "-n", 3) == "é here\n café\n"
    )
    assert execute(*command, "--tokens", 1) == "2 3 4 5 6\n"
    (speaker / "chat_template.jinja").write_text("here {{ messages[0].content }}")
    assert execute(*command, "--prompt", "a", "--chat", "--stop", " h") == " café\n"


def test_log_probabilities_come_with_their_text(speaker):
    token = next(graphkiln.generate(graphkiln.Generator(speaker, target="ref"), "a", logprobs=1))
    assert token.logprob == pytest.approx(1 - np.log(np.e + 6))
    assert token.top_logprobs == (graphkiln.Candidate(2, " caf", token.logprob),)


def test_the_manuals_snippet(speaker):
    (speaker / "smollm").symlink_to(speaker)
    # It samples, so without a seed its first token may be the one that ends the text.
    (speaker / "chat_template.jinja").write_text("a")
    script = "\n".join(snippets("docs/generation.md", "python"))
    seeded = script.replace("top_p=0.9", "top_p=0.9, seed=0")
    assert execute(sys.executable, "-c", seeded, cwd=speaker)


def test_a_batch_has_the_tokens_of_its_rows(target):
    llama, prompts = graphkiln.Generator(LLAMA, target=target), [[5, 6, 7], np.int32([9])]
    together = list(graphkiln.generate(llama, prompts, max_new_tokens=5))
    for row, prompt in enumerate(prompts):
        assert [x.id for x in together if x.row == row] == ids(llama, prompt, max_new_tokens=5)
    assert (together[-1].text, together[-1].ending) == (None, "length")


def test_iterators_are_independent_and_can_be_dropped(target):
    llama = graphkiln.Generator(LLAMA, target=target)
    want = [ids(llama, [first], max_new_tokens=12, top_k=5, seed=3) for first in range(4)]
    dropped, kept = (
        graphkiln.generate(llama, [0], max_new_tokens=12, top_k=5, seed=3) for _ in "ab"
    )
    assert next(dropped) == next(kept)
    del dropped
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(
                pool.map(
                    lambda first: ids(llama, [first], max_new_tokens=12, top_k=5, seed=3), range(4)
                )
            )
            == want
        )
    llama = None
    gc.collect()
    assert [token.id for token in kept] == want[0][1:]


def test_keywords_override_the_folder(tmp_path, target):
    decoders.write_chain(tmp_path, [[0, 1, 2, 3]] * 4)
    config = {"eos_token_id": 0, "no_repeat_ngram_size": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    generator = graphkiln.Generator(tmp_path, target=target)
    assert ids(generator, [2]) == [3, 1, 0]
    own = {"no_repeat_ngram_size": None, "bad_words_ids": np.int64([[3, 3]])}
    assert ids(generator, [0, 2], max_new_tokens=4, **own) == [3, 2, 3, 2]
    with pytest.raises(graphkiln.InputError, match="no setting 'top_q'"):
        ids(generator, [2], top_q=0.5)


def test_without_a_seed_each_call_draws_other_tokens(target):
    llama, options = graphkiln.Generator(LLAMA, target=target), {"max_new_tokens": 20, "top_k": 99}
    assert ids(llama, [1], **options) != ids(llama, [1], **options)


def test_another_input_of_the_decoder(tmp_path, target):
    proto = model(
        """(int64[b, s] input_ids, float[b, p, 4] past, float[b, 1, 4] taste) => (logits, present) {
        x = Gather(table, input_ids)
        present = Concat <axis = 1> (past, x)
        logits = Add(x, taste) }""",
        table=normal(4, 4),
    )
    onnx.save(proto, tmp_path / "model.onnx")
    generator, taste = graphkiln.Generator(tmp_path, target=target), np.float32([[[0, 0, 99, 0]]])
    tokens = graphkiln.generate(generator, [0], inputs={"taste": taste}, max_new_tokens=2)
    taste[:] = 0
    assert [token.id for token in tokens] == [2, 2]
    with pytest.raises(graphkiln.InputError, match=r"'taste', float32 \[1, 1, 4\], is missing"):
        graphkiln.generate(generator, [0])


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (None, "no prompt"),
        ([], "empty"),
        ("", "empty"),
        ("text", "no tokenizer.json"),
        ([1.5], "list of tokens"),
        ([999], "outside the vocabulary"),
    ],
)
def test_a_bad_prompt_is_refused_at_once(prompt, cause):
    with pytest.raises(graphkiln.InputError, match=cause):
        graphkiln.generate(LLAMA, prompt)
