"""Times graphkiln serve over the loopback. It needs the package, with the extra "serve".

overhead: the start, the memory and the processor time of the published MiniLM, on the cpu target.
embeddings: a model of BERT-large's shape, for one client and for many.
chat: many streams from a decoder, beside the same prompts through generate().
"""

import base64
import gc
import math
import random
import statistics
import tempfile
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path

import graphkiln
import numpy as np
import torch

from bench.accuracy import relative_error
from bench.arguments import add_json, add_names, at_least, chosen
from bench.decoding import skeleton_of
from bench.devices import TORCH_DEVICES, require_gpu
from bench.http_load import Server, serving, span_of
from bench.results import Row, correctness, print_row, save_results
from bench.text_folders import CLS, SEP, TALKERS, encoder_skeleton, write_embedder, write_talker
from bench.workloads.table import BERT_LARGE, MINILM

EMBEDDINGS, CHAT = "/v1/embeddings", "/v1/chat/completions"
ENCODERS = {"bert-large": BERT_LARGE, "minilm": MINILM}
SENTENCE = "The quick brown fox jumps over the lazy dog, and then naps in the afternoon sun."
LONE_TOKENS, TEXTS_IN_REQUEST, EMBEDDING_CLIENTS = 128, 32, 64
CHAT_CLIENTS, CHAT_TOKENS = 250, 200  # So many tokens go in, and as many come out.
# Of an embedding in float16, against PyTorch's in float32.
ERROR_LIMIT = 0.02


def request_cpu_ms(server: Server, seconds: float) -> float:
    before = server.cpu_seconds()
    replies = server.load(EMBEDDINGS, [{"input": SENTENCE}], 1, seconds)
    return 1000 * (server.cpu_seconds() - before) / len(replies)


def time_overhead(arguments: Namespace, _folder: Path) -> Row:
    """On one thread, so that no time goes to workers that spin. The two sides take turns."""
    import tokenizers
    from huggingface_hub import snapshot_download

    files = ["*.json", "onnx/model.onnx"]
    folder = Path(snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=files))
    program = graphkiln.compile(folder / "onnx/model.onnx", target="cpu", threads=1)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()

    def embed() -> torch.Tensor:
        ids = np.array([tokenizer.encode(SENTENCE).ids])
        inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        return torch.from_numpy(program.run(inputs)["last_hidden_state"])

    def own_cpu_ms(calls: int = 100) -> float:
        start = time.process_time()
        for _ in range(calls):
            embed()
        return 1000 * (time.process_time() - start) / calls

    with serving(folder, "--cpu", "--threads", "1") as server:
        row = {"ready_s": server.ready_s, "ready_cpu_s": server.cpu_seconds()}
        got = server.ask(EMBEDDINGS, {"input": SENTENCE})["data"][0]["embedding"]
        turns = [(request_cpu_ms(server, arguments.seconds), own_cpu_ms()) for _ in range(3)]
        row["peak_mb"] = server.peak_megabytes()
    served, own = map(statistics.median, zip(*turns, strict=True))
    error = relative_error(torch.tensor(got), torch.nn.functional.normalize(embed().mean(1))[0])
    times = {"request_cpu_ms": served, "model_cpu_ms": own, "overhead_ms": served - own}
    return row | times | {"correct": error < 1e-4}


def time_embeddings(arguments: Namespace, folder: Path) -> Row:
    device = TORCH_DEVICES[arguments.target]
    model, vocabulary = write_embedder(ENCODERS[arguments.encoder], device, folder)
    chance = random.Random(0)

    def passage() -> list[int]:
        """A median of 90 tokens, with a long tail that is cut at 512."""
        length = min(max(round(chance.lognormvariate(math.log(90), 0.7)), 4), 512)
        return vocabulary.draw(length - 2)

    def request_for(texts: list[list[int]]) -> Row:
        return {"input": [*map(vocabulary.text_of, texts)], "encoding_format": "base64"}

    def true_embedding(text: list[int]) -> torch.Tensor:
        ids = torch.tensor([[CLS, *text, SEP]], device=device)
        return torch.nn.functional.normalize(model.float()(ids, torch.ones_like(ids)).mean(1))[0]

    batches = [[passage() for _ in range(TEXTS_IN_REQUEST)] for _ in range(4 * EMBEDDING_CLIENTS)]
    requests, lone = [*map(request_for, batches)], [request_for([vocabulary.draw(LONE_TOKENS - 2)])]
    clients = arguments.clients or EMBEDDING_CLIENTS
    with serving(folder, f"--{arguments.target}") as server:
        entries = server.ask(EMBEDDINGS, requests[0])["data"]
        singles = server.load(EMBEDDINGS, lone, 1, arguments.seconds / 4)
        server.load(EMBEDDINGS, requests, clients, arguments.seconds / 4)
        cpu_before = server.cpu_seconds()
        replies = server.load(EMBEDDINGS, requests, clients, arguments.seconds)
        cores = (server.cpu_seconds() - cpu_before) / span_of(replies)
    got = np.array([np.frombuffer(base64.b64decode(x["embedding"]), "<f4") for x in entries])
    want = torch.stack([*map(true_embedding, batches[0])]).cpu()
    error = relative_error(torch.from_numpy(got), want)
    tokens = sum(len(text) + 2 for reply in replies for text in batches[reply.request])
    return {
        "ready_s": server.ready_s,
        "lone_median_ms": 1000 * statistics.median(x.end - x.start for x in singles),
        "tokens_per_s": tokens / span_of(replies),
        "server_cores": cores,
        "error": error,
        "correct": error <= ERROR_LIMIT,
    }


def time_chat(arguments: Namespace, folder: Path) -> Row:
    """Each side has one round to warm up, and one of other prompts that is timed."""
    vocabulary = write_talker(arguments.decoder, TORCH_DEVICES[arguments.target], folder)
    torch.cuda.empty_cache()
    clients = arguments.clients or CHAT_CLIENTS
    rounds = [[vocabulary.draw(CHAT_TOKENS) for _ in range(clients)] for _ in range(2)]
    fields = {"max_tokens": CHAT_TOKENS, "ignore_eos": True, "stream": True}

    with serving(folder, f"--{arguments.target}") as server:
        for prompts in rounds:
            chats = [[{"role": "user", "content": vocabulary.text_of(x)}] for x in prompts]
            cpu_before = server.cpu_seconds()
            replies = server.load(CHAT, [{"messages": x} | fields for x in chats], clients, 0)
        cores = (server.cpu_seconds() - cpu_before) / span_of(replies)
        answer = server.ask(CHAT, {"messages": chats[0], "max_tokens": 1})
    # Without a tokenizer, generate() spends no time on text.
    (folder / "tokenizer.json").unlink()
    generator = graphkiln.Generator(folder, target=arguments.target)
    for prompts in rounds:
        start = time.perf_counter()
        stream = graphkiln.generate(generator, prompts, max_new_tokens=CHAT_TOKENS, stop_tokens=[])
        engine_rate = sum(1 for _ in stream) / (time.perf_counter() - start)
    first = next(graphkiln.generate(generator, rounds[-1][0], max_new_tokens=1))
    rate = clients * CHAT_TOKENS / span_of(replies)
    said = answer["choices"][0]["message"]["content"].strip()
    return {
        "tokens_per_s": rate,
        "engine_tokens_per_s": engine_rate,
        "share": rate / engine_rate,
        "server_cores": cores,
        "correct": said == vocabulary.text_of([first.id]),
    }


PARTS = {"overhead": time_overhead, "embeddings": time_embeddings, "chat": time_chat}


def add_arguments(parser: ArgumentParser) -> None:
    add_names(parser, PARTS, "PART")
    add_json(parser, "serve.json")
    parser.add_argument("--target", choices=TORCH_DEVICES, default="gpu", help="by default gpu")
    parser.add_argument("--encoder", choices=ENCODERS, default="bert-large")
    parser.add_argument("--decoder", choices=TALKERS, default="llama3-8b")
    parser.add_argument("--clients", type=at_least(1), help="by default 64, and 250 for chat")
    parser.add_argument("--seconds", type=at_least(1), default=4, help="of each timed load")
    parser.add_argument(
        "--export-only", action="store_true", help="make and keep the exports, which needs no GPU"
    )


def main(arguments: Namespace) -> int:
    names = chosen(arguments.names or PARTS, PARTS)
    torch.set_grad_enabled(False)
    if arguments.export_only:
        print(encoder_skeleton(ENCODERS[arguments.encoder]))
        print(skeleton_of(arguments.decoder, TALKERS[arguments.decoder]))
        return 0
    if arguments.target == "gpu" and names != ["overhead"]:
        require_gpu()
    rows = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = PARTS[name](arguments, Path(folder))
        print_row(name, correctness(rows[name]), rows[name])
        save_results({"rows": rows}, arguments.json)
        gc.collect()
    return int(not all(row["correct"] for row in rows.values()))
