"""Five minutes of good clients among bad ones."""

import json
import random
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import graphkiln
import numpy as np
import pytest
import servers
from harness import token_inputs
from servers import BERT, message, text_of, words

pytestmark = [pytest.mark.slow, pytest.mark.targets("cpu", "gpu")]
SECONDS, PERIODS = 300, 10
EMBEDDINGS, CHAT, INFER = "/v1/embeddings", "/v1/chat/completions", "/v2/models/bert/infer"


def chat_of(ids, **fields):
    return {"messages": [{"role": "user", "content": text_of(ids)}], "max_tokens": 16, **fields}


class Clients:
    """Each method is one turn of a kind of client. A good one checks its answer."""

    def __init__(self, server, generator):
        self.server = server
        self.texts = [words(1 + seed % 40, seed) for seed in range(120)]
        self.embeddings = np.array([*map(servers.mean_embedding, self.texts)])
        self.replies = [
            "".join(
                token.text for token in graphkiln.generate(generator, max_new_tokens=16, **chat)
            )
            for chat in ({"messages": chat_of(text)["messages"]} for text in self.texts)
        ]
        self.tensors = [token_inputs(1 + length % 3, length) for length in range(1, 30)]
        self.pooled = [servers.session_of(BERT)([*x.values()])[1] for x in self.tensors]

    def embed(self, chance):
        chosen = chance.sample(range(len(self.texts)), chance.randint(1, 32))
        got = self.server.embed([text_of(self.texts[i]) for i in chosen])
        np.testing.assert_allclose(got, self.embeddings[chosen], atol=2e-5)

    def chat(self, chance):
        i = chance.randrange(len(self.texts))
        body = self.server.post(CHAT, chat_of(self.texts[i], stream=True)).decode()
        chunks = [json.loads(event) for event in re.findall(r"^data: (\{.*)", body, re.MULTILINE)]
        assert "".join(x["choices"][0]["delta"]["content"] for x in chunks) == self.replies[i]

    def infer(self, chance):
        i, own = chance.randrange(len(self.tensors)), str(chance.random())
        request = message(self.tensors[i], id=own, outputs=[{"name": "pooler_output"}])
        answer = self.server.post(INFER, request)
        assert answer["id"] == own
        np.testing.assert_allclose(servers.tensors_in(answer)[0], self.pooled[i], atol=1e-4)

    def stall(self, _chance):
        with ExitStack() as stalled:
            connections = [self.server.stall(EMBEDDINGS, 10**6, b" " * 10**4) for _ in range(64)]
            for connection in map(stalled.enter_context, connections):
                assert connection.recv(12) in (b"HTTP/1.1 408", b"HTTP/1.1 503")

    def leave(self, chance):
        text = chance.choice(self.texts)
        connection = self.server.send("POST", CHAT, chat_of(text, stream=True))
        with connection.getresponse() as response:
            response.readline()
        connection.close()
        self.server.send("POST", EMBEDDINGS, {"input": [text_of(text)] * 200}).close()

    def blunder(self, chance):
        bad_token = token_inputs(1, 5) | {"input_ids": np.full((1, 5), 999)}
        requests = [
            (INFER, message(bad_token)),
            (EMBEDDINGS, {"input": ["w9", "w9 " * chance.randint(100, 5000)]}),
            (EMBEDDINGS, chance.randbytes(10**5)),
            (CHAT, chat_of(words(70))),
            (CHAT, chat_of([9], tools=[{}])),
        ]
        self.server.refusal(*chance.choice(requests))


def resident_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) / 1000


def test_mixed_load(target, tmp_path):
    bert = servers.write_folder(tmp_path / "bert", BERT)
    talker = servers.write_talker(tmp_path / "talker")
    flags = [f"--{target}", "--client-timeout", 5, "--max-queue", 32]
    with servers.serving(bert, talker, *flags) as server:
        clients = Clients(server, graphkiln.Generator(talker, target=target))
        good = [clients.embed, clients.chat, clients.infer] * 3
        kinds = [*good, clients.stall, clients.leave, clients.blunder]
        turns, is_over = [0] * len(kinds), threading.Event()

        def keep_asking(number):
            chance = random.Random(number)
            while not is_over.is_set():
                kinds[number](chance)
                turns[number] += 1

        memory = []
        with ThreadPoolExecutor(len(kinds)) as pool:
            jobs = [pool.submit(keep_asking, number) for number in range(len(kinds))]
            for _ in range(PERIODS):
                before = list(turns)
                time.sleep(SECONDS / PERIODS)
                memory.append(resident_megabytes(server.process))
                if not (all_were_served := all(np.greater(turns, before))):
                    break
            is_over.set()
        for job in jobs:
            job.result()
        print("Turns:", turns, "Megabytes:", memory)
        assert all_were_served
        # Caches of sizes and the allocators' pools fill during the first periods.
        assert memory[-1] < 1.05 * memory[PERIODS // 2 - 1]
        server.wait_for("queued_requests", 0)
        server.process.terminate()
        assert (server.process.wait(30), server.log()) == (0, "")
