"""One decoder's generation, checked against PyTorch and timed beside it."""

import copy
import json
import random
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import graphkiln
import onnx
import torch
import transformers  # noqa: F401  Here, so that each forked worker has it already.
from torch import Tensor, nn

from bench import peer, timing
from bench.accuracy import relative_error
from bench.driver import Driver
from bench.paths import SKELETONS
from bench.results import Row
from bench.skeletons import in_four_bits, save_skeleton, save_with_weights, state_of
from bench.workloads.decoders import FusedLlama, WithPast, export_with_past
from bench.workloads.kinds import Workload
from bench.workloads.table import DECODERS
from bench.workloads.weights import instantiate

CONTEXT, TIMED_TOKENS, ROUNDS = 512, 64, 3
VOCABULARY = 32000  # Every decoder has at least these tokens.
ROWS = (4, 16, 64, 256)
PROMPT = [3 + i * 7919 % 31991 for i in range(CONTEXT)]


def skeleton_of(name: str, build: Callable[[], nn.Module] | None = None) -> Path:
    if not (path := SKELETONS / f"{name}.onnx").exists():
        with torch.device("meta"):
            model = (build or DECODERS[name].build)().half()
        save_skeleton(export_with_past(model.to_empty(device="cpu")), WithPast(model), path)
    return path


def write_files(name: str, model: nn.Module, driver: Driver) -> None:
    state = state_of(WithPast(model))
    wide, narrow = (onnx.load(skeleton_of(name)) for _ in range(2))
    save_with_weights(wide, state, driver.model)
    save_with_weights(narrow, in_four_bits(narrow, state), driver.folder / "int4.onnx")


def generated(driver: Driver, prompt: list[int], count: int, *flags: str) -> Row:
    words = ["--tokens", ",".join(map(str, prompt)), "-n", str(count), "--stop-tokens", ""]
    words += ["--set", "prompt_lookup_num_tokens=0"]
    report: Row = json.loads(driver.call("generate", *words, "--json", *flags))
    return report


def with_logits(driver: Driver, prompt: list[int], count: int, *flags: str) -> tuple[Row, Tensor]:
    report = generated(driver, prompt, count, "--outputs", str(driver.folder), *flags)
    return report, driver.last_output()[:, 0]


def fresh_prompt(length: int, vocabulary: int = VOCABULARY) -> list[int]:
    """It shares no prefix with another, which would spare its prefill and its pages."""
    return random.choices(range(3, vocabulary), k=length)


def arrivals_ms(
    generator: graphkiln.Generator, prompts: list[list[int]], count: int
) -> list[float]:
    start = time.perf_counter()
    # Random weights repeat themselves, so prompt lookup would flatter them.
    tokens = graphkiln.generate(
        generator, prompts, max_new_tokens=count, stop_tokens=[], prompt_lookup_num_tokens=0
    )
    last = len(prompts) - 1
    return [1000 * (time.perf_counter() - start) for token in tokens if token.row == last]


def token_ms(generator: graphkiln.Generator, rows: int = 1, vocabulary: int = VOCABULARY) -> float:
    """The first few tokens are left out, as they record the CUDA graph.

    The first rows start to decode while the last are read, so all are given time to go on.
    """
    prompts = [fresh_prompt(CONTEXT - TIMED_TOKENS // 2 - 4, vocabulary) for _ in range(rows)]
    times = arrivals_ms(generator, prompts, TIMED_TOKENS + 5 + rows // 4)
    return (times[4 + TIMED_TOKENS] - times[4]) / TIMED_TOKENS


def prompt_ms(
    generator: graphkiln.Generator, length: int = CONTEXT, vocabulary: int = VOCABULARY
) -> float:
    return min(arrivals_ms(generator, [fresh_prompt(length, vocabulary)], 1)[0] for _ in range(4))


class DecodingContest:
    """The constructor does the slow work. Only `measure` needs the machine to itself."""

    def __init__(self, name: str, *, compiles_peer: bool) -> None:
        torch.set_grad_enabled(False)
        llama = Workload(lambda: (DECODERS[name].build(), ()))
        self.model, _ = instantiate(llama, "cuda")
        # The KV cache of 256 rows fits beside the other models only if heads share it.
        config = self.model.config
        self.rows = ROWS if config.num_key_value_heads < config.num_attention_heads else ROWS[:-1]
        fused = FusedLlama(self.model, CONTEXT)
        whole = torch.tensor([PROMPT], device="cuda"), torch.arange(CONTEXT, device="cuda")
        last = whole[0][:, -1:].clone(), whole[1][-1:].clone()
        self.read_prompt: Callable[[], object] = lambda: fused(*whole)
        self.read_prompt()
        self.peer_error = relative_error(fused(*last), self.model(whole[0]).logits[:, -1].float())
        self.steps: dict[str, Callable[[], object]] = {"eager_ms": lambda: fused(*last)}
        if compiles_peer:
            self.steps["compiled_ms"] = peer.compiled(fused, last)

    def check_answers(self, driver: Driver, narrow: Driver) -> Row:
        """Each step's logits must fail the check of the next step."""
        report, logits = with_logits(driver, PROMPT, 4)
        text = torch.tensor([PROMPT + report["tokens"][0][:-1]], device="cuda")
        want = copy.deepcopy(self.model).float()(text).logits[0, -4:]
        torch.cuda.empty_cache()
        limit = 2 * relative_error(self.model(text).logits[0, -4:], want)
        error, other_error = (relative_error(logits.roll(shift, 0), want) for shift in (0, 1))
        packed, expanded = (
            with_logits(narrow, PROMPT[:1], 1, *flags)[1]
            for flags in ([], ["--disable-pass", "stream_weights"])
        )
        narrow_error = relative_error(packed, expanded)
        return {
            "error": error,
            "int4_kernel_error": narrow_error,
            "error_limit": limit,
            "correct": max(error, narrow_error, self.peer_error) <= limit < other_error,
            "cold_first_token_s": report["compile_s"] + report["first_token_ms"] / 1000,
        }

    def check_memory(self, driver: Driver, count: int) -> Row:
        """With the kernels that a short text has left in the cache."""
        config, report = self.model.config, generated(driver, PROMPT[:1], count)
        entries = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
        needed = sum(x.nbytes for x in self.model.parameters()) + 2 * entries * count
        return {
            "long_ms": report["ms_per_token"],
            "long_kernels_compiled": report["kernels_compiled"],
            "peak_over_needed": report["peak_bytes"] / needed,
        }

    def measure(self, driver: Driver, long_text: int) -> Row:
        narrow = Driver(driver.binary, driver.folder, driver.flags)
        narrow.model = driver.folder / "int4.onnx"
        row = self.check_answers(driver, narrow) | self.check_memory(driver, long_text)
        wide, packed = (graphkiln.Generator(x.model, target="gpu") for x in (driver, narrow))
        clocks: dict[str, Callable[[], float]] = {
            "graphkiln_ms": lambda: token_ms(wide),
            "int4_ms": lambda: token_ms(packed),
            "prompt_ms": lambda: prompt_ms(wide),
            "int4_prompt_ms": lambda: prompt_ms(packed),
            "peer_prompt_ms": lambda: timing.replay_ms(self.read_prompt, 0.2),
        } | {key: partial(timing.replay_ms, step, 0.3) for key, step in self.steps.items()}
        times = timing.in_turns(clocks, ROUNDS)
        return {
            "ratio": min(times[key] for key in self.steps) / times["graphkiln_ms"],
            "int4_gain": times["graphkiln_ms"] / times["int4_ms"],
            **times,
            **{f"rows{rows}_ms": token_ms(wide, rows) for rows in self.rows},
            **{f"int4_rows{rows}_ms": token_ms(packed, rows) for rows in self.rows},
            **row,
        }
