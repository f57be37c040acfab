"""Requests that share a generator get what they would get alone."""

import asyncio
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import decoders
import graphkiln
import hybrids
import numpy as np
import onnx
import pytest
from harness import execute, model, normal
from test_generating import LLAMA, ids

# It never reaches its length while a test lasts.
ENDLESS = {"max_new_tokens": 30_000, "prompt_lookup_num_tokens": 0}


def await_idleness(generator):
    deadline = time.monotonic() + 60
    while generator.held_pages and time.monotonic() < deadline:
        time.sleep(0.01)
    assert generator.held_pages == 0


def saved(proto, folder):
    onnx.save(proto, folder / "model.onnx")
    return folder


def check_in_a_crowd(path, target, requests, draw):
    alone = graphkiln.Generator(path, target=target, batch_invariant=True)
    want = [ids(alone, **request) for request in requests]
    # There is room for about as much as the largest request has needed.
    limit = alone.peak_bytes
    crowded = graphkiln.Generator(path, target=target, batch_invariant=True, memory_limit=limit)
    cuts = [draw.choice([None, None, draw.randrange(20)]) for _ in requests]

    def client(request, cut):
        with graphkiln.generate(crowded, **request) as stream:
            return [token.id for token, _ in zip(stream, range(cut or 99), strict=False)]

    with ThreadPoolExecutor(50) as pool:
        got = list(pool.map(client, requests, cuts))
    assert got == [tokens[: cut or 99] for tokens, cut in zip(want, cuts, strict=True)]
    assert crowded.peak_bytes <= limit
    await_idleness(crowded)


@pytest.mark.targets("cpu", "gpu")
def test_requests_that_arrive_are_cancelled_and_are_evicted_at_random(target):
    draw = random.Random(0)
    stems = [[draw.randrange(128) for _ in range(150)] for _ in range(5)]
    requests = [
        {
            "prompt": [*draw.choice(stems)[: draw.randrange(150)], draw.randrange(128)],
            "max_new_tokens": draw.randrange(1, 90),
            "seed": seed,
            "temperature": draw.choice([0, 0.1, 1]),
            "top_k": draw.choice([3, 128]),
            "repetition_penalty": draw.choice([1, 1, 1.3]),
            "num_beams": draw.choice([1] * 9 + [2]),
        }
        for seed in range(200)
    ]
    check_in_a_crowd(LLAMA, target, requests, draw)


@pytest.mark.targets("cpu", "gpu")
def test_rows_that_outgrow_the_pool_take_turns(tmp_path, target):
    """A page takes 16 KB, and the six rows need three each. The logits count the cache's tokens."""
    proto = model(
        """(int64[b, s] input_ids, float[b, p, 64] past) => (logits, present) {
        x = Gather(table, input_ids)
        present = Concat <axis = 1> (past, x)
        counts = ReduceSum(present, axes)
        logits = Neg(counts) }""",
        table=np.eye(64, dtype=np.float32),
        axes=np.int64([1]),
    )
    generator = graphkiln.Generator(saved(proto, tmp_path), target=target, memory_limit=260_000)
    tokens = list(graphkiln.generate(generator, [[x] * 2 for x in range(6)], max_new_tokens=140))
    for row in range(6):
        text = [row] * 2
        for _ in range(140):
            text.append(np.bincount(text, minlength=64).argmin())
        assert [token.id for token in tokens if token.row == row] == text[2:]
    await_idleness(generator)


@pytest.mark.targets("cpu", "gpu")
@pytest.mark.parametrize("form", ["operators", "state space"])
def test_requests_with_states_are_cancelled_and_are_evicted_at_random(tmp_path, target, form):
    draw, folder = random.Random(0), saved(hybrids.FORMS[form](), tmp_path)
    requests = [
        {
            "prompt": hybrids.prompts_of(draw.randrange(1, 100))[0],
            "max_new_tokens": draw.randrange(1, 90),
            "num_beams": draw.choice([1, 1, 1, 3]),
        }
        for _ in range(60)
    ]
    check_in_a_crowd(folder, target, requests, draw)


@pytest.mark.targets("cpu")
def test_pages_leave_room_for_the_states_of_other_rows(tmp_path, target):
    """A page takes 8 KB. The rows would fill the memory with those, and the long text does."""
    folder, limit = saved(hybrids.with_operators(), tmp_path), 1_000_000
    generator = graphkiln.Generator(folder, target=target, memory_limit=limit)
    tokens = list(
        graphkiln.generate(generator, [[row % 24] for row in range(40)], max_new_tokens=300)
    )
    assert len({token.row for token in tokens[:100]}) > 8
    *_, last = graphkiln.generate(generator, [1], max_length=10**5, stop_tokens=[])
    assert last.ending == "capacity"
    assert generator.peak_bytes <= limit


def test_a_second_turn_reuses_the_pages_of_the_first(target):
    llama, first = graphkiln.Generator(LLAMA, target=target), list(range(120))
    second = [*first, *ids(llama, first, max_new_tokens=12), 4, 5]
    stream = graphkiln.generate(llama, second, max_new_tokens=5)
    fresh = graphkiln.Generator(LLAMA, target=target)
    assert [token.id for token in stream] == ids(fresh, second, max_new_tokens=5)
    assert stream.usage == graphkiln.Usage(134, 5, 128)
    # The second page has the same tokens, but after others.
    other = graphkiln.generate(llama, [9, *second[1:]], max_new_tokens=1)
    assert (len(list(other)), other.usage.cached_tokens) == (1, 0)


def test_a_request_joins_one_that_runs_and_a_cancelled_one_frees_its_pages(tmp_path, target):
    proto = decoders.chain_decoder(np.roll(np.eye(8), 1, 1))
    generator = graphkiln.Generator(saved(proto, tmp_path), target=target)
    endless = graphkiln.generate(generator, [0], num_beams=2, **ENDLESS)
    reader = threading.Thread(target=list, args=[endless])
    reader.start()
    assert ids(generator, [3], max_new_tokens=3) == [4, 5, 6]
    assert reader.is_alive()
    endless.cancel()
    reader.join()
    await_idleness(generator)


def test_a_request_that_fails_does_not_disturb_the_others(tmp_path, target):
    """Token 7 is in the vocabulary, but not in the table."""
    logits = np.roll(np.eye(8), 1, 1)[:7]
    logits[3] = np.eye(8)[0]
    proto = decoders.chain_decoder(np.eye(8))
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32(logits), "table"))
    generator = graphkiln.Generator(saved(proto, tmp_path), target=target)
    sound = graphkiln.generate(generator, [3], max_new_tokens=200, prompt_lookup_num_tokens=0)
    with pytest.raises(graphkiln.InputError, match="the index 7 is out of range"):
        ids(generator, [4], max_new_tokens=9)
    assert [token.id for token in sound] == [0, 1, 2, 3] * 50
    await_idleness(generator)


@pytest.mark.parametrize("flags", [[], ["recognise_attention"]], ids=["fused", "apart"])
def test_what_one_request_leaves_in_a_page_never_reaches_another(tmp_path, target, flags):
    proto = decoders.masked_decoder("sliced triangle")
    table = decoders.WEIGHTS["table"].copy()
    table[23] = np.nan
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(table, "table"))
    generator = graphkiln.Generator(saved(proto, tmp_path), target=target, disable_passes=flags)
    options = {"max_new_tokens": 4, "suppress_tokens": [23], "logprobs": 0}
    want = list(graphkiln.generate(generator, [1, 2], **options))
    list(graphkiln.generate(generator, [[23] * 20] * 3, max_new_tokens=1))
    assert list(graphkiln.generate(generator, [1, 2], **options)) == want


def test_encoder_decoders_take_turns(tmp_path, target):
    decoders.write_encoder_decoder(tmp_path / "export")
    generator = graphkiln.Generator(tmp_path / "export", target=target)
    prompts = [[4, 9, 2], [7], [1, 1, 17, 20]]
    want = [ids(generator, prompt, max_new_tokens=8) for prompt in prompts]
    streams = [graphkiln.generate(generator, prompt, max_new_tokens=8) for prompt in prompts]
    assert [[token.id for token in stream] for stream in streams] == want


def test_streams_wait_on_an_event_loop(tmp_path, target):
    proto = decoders.chain_decoder(normal(8, 8))
    generator = graphkiln.Generator(saved(proto, tmp_path), target=target)

    async def read(stream):
        return [token.id async for token in stream]

    async def read_all():
        endless = graphkiln.generate(generator, [0], num_beams=2, **ENDLESS)
        waiting = asyncio.create_task(read(endless))
        streams = [graphkiln.generate(generator, [x], max_new_tokens=9) for x in range(8)]
        texts = await asyncio.gather(*map(read, streams))
        endless.cancel()
        return texts, await waiting

    want = [ids(generator, [x], max_new_tokens=9) for x in range(8)]
    assert asyncio.run(read_all()) == (want, [])


def test_a_process_may_end_while_it_generates(target):
    script = f"""
import threading, graphkiln
generator = graphkiln.Generator({str(LLAMA)!r}, target={target!r})
stream = graphkiln.generate(generator, [1], max_new_tokens=10_000)
print(next(stream).row)
threading.Thread(target=lambda kept: threading.Event().wait(), args=[stream], daemon=True).start()
"""
    assert execute(sys.executable, "-c", script) == "0\n"
