"""graphkiln serve on Ray. tests/suite/interfaces has the tests of the application itself."""

import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException

import graphkiln
import numpy as np
import pytest
import servers
from harness import execute, token_inputs
from servers import BERT, COMMAND, Server, message, session_of, tensors_in
from triton_client import check_with_triton

INFER = "/v2/models/bert/infer"
REQUESTS = [token_inputs(batch, length) for batch in (1, 2) for length in range(3, 19)]
ANSWERS = [session_of(BERT)(list(inputs.values())) for inputs in REQUESTS]


@contextmanager
def two_replicas(*words, tracer=()):
    line = [*tracer, *COMMAND, "--replicas", "2", *map(str, words)]
    with subprocess.Popen(
        line, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        try:
            assert any(line.startswith("Serving") for line in process.stdout)
            yield Server(process, 8000)
        finally:
            subprocess.run(["pkill", "-KILL", "-s", str(process.pid)], check=False)


def load(server, clients, is_over):
    """(start, seconds, status) of each request. An answer must be right, and be the asker's."""

    def client(number):
        record = []
        while not is_over():
            i, own, start = (
                (number + len(record)) % len(REQUESTS),
                f"{number}.{len(record)}",
                time.time(),
            )
            try:
                status, answer = server.ask("POST", INFER, message(REQUESTS[i], id=own))
            except (ConnectionError, HTTPException):
                status = time.sleep(0.1)
            record.append((start, time.time() - start, status))
            if status == 200:
                assert answer["id"] == own
                for got, want in zip(tensors_in(answer), ANSWERS[i], strict=True):
                    np.testing.assert_allclose(got, want, atol=1e-4)
        return record

    pool = ThreadPoolExecutor(clients)
    jobs = [pool.submit(client, number) for number in range(clients)]
    return lambda: [entry for job in jobs for entry in job.result()]


def test_two_replicas_that_batch():
    flags = ["--max-batch", 16, "--mask", "attention_mask", "--max-body", 100000]
    with two_replicas(BERT, "--name", "bert", *flags) as server:
        process = server.process
        check_with_triton(server.port)
        over = []
        results = load(server, 32, lambda: over)
        try:
            time.sleep(15)
            bad = REQUESTS[0] | {"input_ids": np.full((1, 3), 999)}
            assert "out of range" in server.refusal(INFER, message(bad))
            server.refusal(INFER, b" " * 100001, 413)
            name = "ServeReplica:graphkiln:"
            replicas = execute("pgrep", "-s", process.pid, "-f", name).split()
            answered, killed = server.metric('requests_total{status="200"}'), time.time()
            os.kill(int(replicas[0]), signal.SIGKILL)
            time.sleep(30)
            server.wait_for("replicas", len(replicas))
            assert len(replicas) == 2
            assert server.metric('requests_total{status="200"}') > answered
            assert server.metric("batch_requests_sum") > server.metric("batch_requests_count")
            stopped = time.time()
            process.terminate()
            assert process.wait(60) == 0
        finally:
            over.append(True)
        record = results()
    for begun, seconds, status in record:
        if begun + seconds < killed or (killed + 20 < begun and begun + seconds < stopped):
            assert status == 200, (begun - killed, seconds, stopped - killed)
        # A request that meets the shutdown is answered, or refused before it is admitted.
        assert status in (200, 500, 503) or begun > stopped


def test_text_and_the_guards(tmp_path):
    import openai

    (tmp_path / "key").write_text("sesame")
    embedder = servers.write_folder(tmp_path / "embedder", BERT)
    talker = servers.write_talker(tmp_path / "talker")
    messages, text = [{"role": "user", "content": "w9 w10"}], servers.words(9)
    flags = ["--api-key-file", tmp_path / "key", "--max-queue", 1]
    with two_replicas(embedder, talker, *flags) as server:
        stalled = [server.stall("/v1/embeddings") for _ in range(8)]
        client = server.openai("sesame")
        (got,) = client.embeddings.create(model="embedder", input=servers.text_of(text)).data
        np.testing.assert_allclose(got.embedding, servers.mean_embedding(text), atol=1e-5)
        chunks = client.chat.completions.create(
            model="talker", messages=messages, max_tokens=9, stream=True
        )
        want = graphkiln.generate(talker, messages=messages, max_new_tokens=9)
        assert "".join(x.choices[0].delta.content for x in chunks) == "".join(x.text for x in want)
        with pytest.raises(openai.AuthenticationError):
            server.openai("other").models.list()
        assert server.ask("GET", "/metrics")[0] == 401
        assert server.ask("GET", "/v2/health/ready")[0] == 200
        for path in ("/v2/health/ready", "/v2"):
            assert server.ask("GET", path, None, {"Host": "other.example"})[0] == 403
        for connection in stalled:
            connection.close()


def test_a_full_queue_and_nothing_leaves_the_machine(tmp_path):
    tracer = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", tmp_path / "calls"]
    flags = ["--name", "bert", "--max-queue", 2, "--max-batch", 8, "--batch-delay", 500]
    with two_replicas(BERT, *flags, tracer=tracer) as server:
        end = time.time() + 3
        results = load(server, 8, lambda: time.time() > end)
        assert server.ask("GET", "/v2/health/live")[0] == 200
        assert {status for _, _, status in results()} == {200, 503}
        listening = [line.split()[3] for line in execute("ss", "-Hltn").splitlines()]
    assert [x for x in listening if not re.match(r"(\[::ffff:)?127\.0\.0\.1|\[::1\]", x)] == []
    assert "169.254" not in (tmp_path / "calls").read_text()


def test_a_bad_model_is_refused_before_ray_starts():
    assert "No such file" in servers.failure_of("missing.onnx", "--replicas", 2, "--port", 8000)


def test_a_replica_has_a_gpu_to_itself_where_there_are_enough():
    from graphkiln._serve.cluster import gpu_share

    assert [gpu_share(4, gpus) for gpus in (8, 4, 3, 1, 0)] == [1, 1, 0.5, 0.25, 1]


def test_only_a_lost_device_makes_a_replica_unhealthy():
    from graphkiln._serve.application import Application
    from graphkiln._serve.cluster import Replica
    from graphkiln._serve.settings import parse

    replica = object.__new__(Replica)
    replica.application = Application(parse([str(BERT)]))
    refusal_for = replica.application.traffic.refusal_for
    assert refusal_for(graphkiln.SystemFailure("out of memory")).status == 500
    replica.check_health()
    assert refusal_for(graphkiln.DeviceLost("an illegal address")).status == 500
    with pytest.raises(graphkiln.DeviceLost, match="illegal address"):
        replica.check_health()
