"""The server's completions and chat, which must say what generate() does."""

import json
from concurrent.futures import ThreadPoolExecutor

import graphkiln
import pytest
from servers import serving, text_of, words, write_talker

# OpenAI has deprecated completions, which other servers still offer.
pytestmark = [pytest.mark.targets("cpu", "gpu"), pytest.mark.filterwarnings("ignore:deprecated")]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES = [{"role": "system", "content": "w20 w21"}, {"role": "user", "content": "w30 w31 w32"}]


def generated(generator, *prompt, count=12, **options):
    tokens = graphkiln.generate(generator, *prompt, max_new_tokens=count, **options)
    return "".join(token.text for token in tokens)


def test_openais_client_chats(target, tmp_path):
    folder = write_talker(tmp_path / "talker")
    generator = graphkiln.Generator(folder, target=target)
    want = generated(generator, messages=MESSAGES)
    with serving(folder, f"--{target}") as server:

        def chat(messages=MESSAGES, **fields):
            create = server.openai().chat.completions.create
            return create(model="talker", messages=messages, max_completion_tokens=12, **fields)

        answer = chat(frequency_penalty=0, response_format={"type": "text"}, user="me")
        (choice,) = answer.choices
        assert (choice.message.content, choice.finish_reason) == (want, "length")
        assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (8, 20)

        *chunks, last = chat(stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == want
        assert chunks[0].choices[0].delta.role == "assistant"
        assert [x.choices[0].finish_reason for x in chunks] == [None] * 11 + ["length"]
        assert (last.choices, last.usage, last.id) == ([], answer.usage, chunks[0].id)

        assert server.post(CHAT, {"messages": MESSAGES})["usage"]["total_tokens"] == 64
        stop = " ".join(want.split()[4:6])
        (choice,) = chat(stop=[stop]).choices
        assert (choice.message.content, choice.finish_reason) == (want[: want.index(stop)], "stop")
        in_parts = [
            {"role": "developer", "content": "w20 w21"},
            {"role": "user", "content": [{"type": "text", "text": x} for x in ("w30 w31", "w32")]},
        ]
        assert chat(in_parts).choices[0].message.content == want
        assert chat([*MESSAGES, choice.message.model_dump(), MESSAGES[1]]).usage.prompt_tokens > 12

        drawn = chat(temperature=2, seed=5, n=3)
        assert len({choice.message.content for choice in drawn.choices}) == 3
        assert (drawn.usage.prompt_tokens, drawn.usage.completion_tokens) == (8, 36)
        want = generated(generator, messages=MESSAGES, temperature=2, top_p=0.8, seed=5)
        assert chat(temperature=2, top_p=0.8, seed=5).choices[0].message.content == want


def test_openais_client_completes(target, tmp_path):
    folder = write_talker(tmp_path / "talker", eos_token_id=7)
    generator, prompts = graphkiln.Generator(folder, target=target), [words(3), words(11)]
    want = [generated(generator, prompt, count=16) for prompt in prompts]
    with serving(folder, f"--{target}") as server:

        def complete(prompt, **fields):
            return server.openai().completions.create(model="talker", prompt=prompt, **fields)

        for given in (prompts, [*map(text_of, prompts)]):
            assert [choice.text for choice in complete(given).choices] == want
        texts = [""] * 4
        for chunk in complete(prompts, n=2, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].text
        assert texts == [want[0], want[0], want[1], want[1]]
        (choice,) = complete("w9", logit_bias={"7": 100}).choices
        assert (choice.text, choice.finish_reason) == ("", "stop")
        endless = {"logit_bias": {"7": 100}, "extra_body": {"ignore_eos": True}}
        assert complete("w9", max_tokens=2, **endless).choices[0].text == " w7 w7"
        answer = complete(words(60), max_tokens=1000, logit_bias={"7": -100})
        assert (answer.choices[0].finish_reason, answer.usage.total_tokens <= 65) == (
            "length",
            True,
        )


def test_sampling_follows_the_folder_unless_the_request_says_otherwise(target, tmp_path):
    write_talker(tmp_path, do_sample=True, temperature=3.0, top_k=9)
    generator = graphkiln.Generator(tmp_path, target=target)
    cases = [
        ({}, {"temperature": 3.0, "top_k": 9}),
        ({"top_k": 50}, {"temperature": 3.0, "top_k": 50}),
        ({"temperature": 0}, {}),
    ]
    with serving(tmp_path, f"--{target}") as server:
        answers = [
            server.post(CHAT, {"messages": MESSAGES, "max_tokens": 12, "seed": 1, **fields})
            for fields, _ in cases
        ]
    texts = [answer["choices"][0]["message"]["content"] for answer in answers]
    assert texts == [generated(generator, messages=MESSAGES, seed=1, **x) for _, x in cases]
    assert len(set(texts)) == len(cases)


def test_log_probabilities(target, tmp_path):
    folder, prompt = write_talker(tmp_path / "talker"), [5, 30, 31, 6]
    generator = graphkiln.Generator(folder, target=target)
    tokens = list(graphkiln.generate(generator, prompt, max_new_tokens=4, logprobs=3))
    own = pytest.approx([token.logprob for token in tokens], abs=1e-4)
    likeliest = [
        pytest.approx({x.text: x.logprob for x in token.top_logprobs}, abs=1e-4) for token in tokens
    ]
    with serving(folder, f"--{target}") as server:
        client, fields = server.openai(), {"model": "talker", "max_tokens": 4}
        got = client.completions.create(prompt=prompt, logprobs=3, **fields).choices[0].logprobs
        assert (got.token_logprobs, got.top_logprobs) == (own, likeliest)
        assert got.tokens == [token.text for token in tokens]
        assert got.text_offset == [len("".join(got.tokens[:i])) for i in range(4)]

        fields |= {"messages": [{"role": "user", "content": "w30 w31"}], "logprobs": True}
        whole = client.chat.completions.create(top_logprobs=3, **fields).choices[0].logprobs.content
        assert [{x.token: x.logprob for x in entry.top_logprobs} for entry in whole] == likeliest
        assert [bytes(entry.bytes).decode() for entry in whole] == got.tokens
        chunks = client.chat.completions.create(stream=True, **fields)
        assert [x.logprob for chunk in chunks for x in chunk.choices[0].logprobs.content] == own


def test_bad_requests(target, tmp_path):
    with serving(write_talker(tmp_path), f"--{target}", "--max-inputs", 4) as server:
        for name, value in [
            ("tools", [{"type": "function", "function": {"name": "f"}}]),
            ("response_format", {"type": "json_schema", "json_schema": {"name": "s"}}),
            ("presence_penalty", 0.5),
            ("reasoning_effort", "low"),
            ("messages", []),
            ("temperature", -1),
            ("max_tokens", 0),
            ("max_tokens", 2**64),
            ("stop", ["a"] * 17),
            ("logit_bias", {"w9": 1}),
            ("stream", "yes"),
            ("top_logprobs", 2),
        ]:
            assert server.refusal(CHAT, {"messages": MESSAGES, name: value})["param"] == name
        for entry, cause in [
            ({"role": "tool", "content": "w9"}, "'role'"),
            ({"content": "w9"}, "'role'"),
            ({"role": "user"}, "'content' is required"),
            ({"role": "user", "content": [{"type": "image_url"}]}, "image_url"),
            ({"role": "user", "content": "w9 " * 10**6}, "may have 262144"),
            ("w9", "expected an object"),
        ]:
            assert cause in server.refusal(CHAT, {"messages": [entry]})["message"]
        too_long = server.refusal(COMPLETIONS, {"prompt": text_of(words(70)), "stream": True})
        assert all(length in too_long["message"] for length in ("70", "64"))
        assert "vocabulary" in server.refusal(COMPLETIONS, {"prompt": [500]})["message"]
        assert server.refusal(COMPLETIONS, {"prompt": "w9", "echo": True})["param"] == "echo"
        assert server.refusal(COMPLETIONS, {"prompt": ["w9", "w9"], "n": 3}, 413)["param"] == "n"
        assert server.refusal(CHAT, {"messages": MESSAGES * 3}, 413)["param"] == "messages"
        assert server.log() == ""


def test_many_streams_get_their_own_tokens(target, tmp_path):
    generator = graphkiln.Generator(write_talker(tmp_path), target=target)
    prompts = [words(length) for length in range(1, 25)]
    with serving(tmp_path, f"--{target}") as server:

        def stream(prompt):
            body = server.post(COMPLETIONS, {"prompt": prompt, "max_tokens": 12, "stream": True})
            *events, last = [x.removeprefix("data: ") for x in body.decode().split("\n\n")[:-1]]
            assert last == "[DONE]"
            return "".join(json.loads(event)["choices"][0]["text"] for event in events)

        with ThreadPoolExecutor(len(prompts)) as pool:
            assert list(pool.map(stream, prompts)) == [generated(generator, x) for x in prompts]
        label = f'{{model="{tmp_path.name}"}}'
        assert server.metric(f"generated_tokens_total{label}") == 12 * len(prompts)
        assert server.metric(f"first_token_seconds_count{label}") == len(prompts)


def test_a_dropped_stream_stops_generating(target, tmp_path):
    folder = write_talker(tmp_path)
    (folder / "config.json").write_text(json.dumps({"max_position_embeddings": 30_000}))
    label = f'{{model="{tmp_path.name}"}}'
    with serving(folder, f"--{target}") as server:
        request = {"prompt": "w9", "max_tokens": 20_000, "stream": True}
        connection = server.send("POST", COMPLETIONS, request)
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data: ")
            assert server.metric(f"kv_cache_pages{label}") > 0
        connection.close()
        server.wait_for(f"kv_cache_pages{label}", 0)
        server.wait_for('requests_total{status="499"}', 1)
        assert server.metric("queued_requests") == 0
        assert server.metric(f"generated_tokens_total{label}") < 20_000
