"""What makes the server safe to expose: its guards, its limits, and how it ends."""

import os
import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from harness import model
from servers import BERT, answer_on, message, serving, tensors_in, wait_until, write_folder

pytestmark = pytest.mark.targets("cpu")
INFER, EMBEDDINGS, ENDLESS = "/v2/models/model/infer", "/v1/embeddings", 2**62


@pytest.fixture
def counter(tmp_path):
    """It takes as long as a request asks."""
    proto = model("""(float[n] x, int64 count) => (float[n] y) {
        y = Loop(count, , x) <body = step (int64 i, bool go, float[n] h)
            => (bool on, float[n] z) { on = Identity(go) z = Neg(h) }> }""")
    onnx.save(proto, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def counting(count):
    return message({"x": np.float32([1]), "count": np.array(count)})


def rest_of(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


def test_only_local_and_named_hosts_are_answered(target, counter):
    with serving(counter, f"--{target}", "--allow-host", "Models.example") as server:
        for host, status in [
            ("localhost:1", 200),
            ("127.0.0.1", 200),
            ("[::1]:8000", 200),
            ("models.EXAMPLE:443", 200),
            ("other.example", 403),
            ("localhost.example", 403),
            ("127.0.0.1.example", 403),
        ]:
            assert server.ask("POST", INFER, counting(1), {"Host": host})[0] == status, host


@pytest.mark.parametrize("source", ["file", "environment"])
def test_a_key_guards_all_but_health(target, tmp_path, source):
    import openai

    (tmp_path / "key").write_text("sesame\n")
    flags = ["--api-key-file", tmp_path / "key"] if source == "file" else []
    variables = os.environ | ({} if flags else {"GRAPHKILN_API_KEY": "sesame"})
    folder = write_folder(tmp_path / "model", BERT)
    with serving(folder, f"--{target}", *flags, env=variables) as server:
        for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/model/ready"):
            assert server.ask("GET", path)[0] == 200
        for path in (
            "/v1/models",
            "/v2",
            "/v2/models/model",
            "/metrics",
            "/v2/models/model/config",
        ):
            for header, status in (("", 401), ("Bearer sesam", 401), ("bearer sesame", 200)):
                assert server.ask("GET", path, None, {"Authorization": header})[0] == status
        assert server.ask("POST", INFER, counting(1))[0] == 401
        with pytest.raises(openai.AuthenticationError):
            server.openai("other").embeddings.create(model="model", input="w9")
        assert server.openai("sesame").embeddings.create(model="model", input="w9").data


def test_stalled_uploads_hold_no_place(target, counter):
    with serving(counter, f"--{target}", "--max-queue", 1) as server, ExitStack() as stalled:
        for _ in range(50):
            stalled.enter_context(server.stall(INFER))
        assert tensors_in(server.post(INFER, counting(3))) == [-1]
        server.process.terminate()
        assert server.process.wait(60) == 0


def test_a_request_has_a_deadline_and_a_size(target, counter):
    with serving(counter, f"--{target}", "--client-timeout", 0.5, "--max-body", 1000) as server:
        assert rest_of(server.stall(INFER)).startswith(b"HTTP/1.1 408")
        headless = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        headless.sendall(b"POST / HTTP/1.1\r\nHost: loc")
        assert rest_of(headless) == b""
        with server.stall(INFER, length=1001) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"
        assert "1000 bytes" in server.refusal(INFER, b" " * 3_000_000, 413)
        chunked = server.send("GET", "/v2")
        chunked.getresponse().read()
        chunked.request("POST", INFER, iter([b" " * 600] * 2))
        assert answer_on(chunked)[0] == 413
        assert server.ask("POST", INFER, b"", {"Content-Encoding": "gzip"})[0] == 400


def test_a_client_that_reads_nothing_is_dropped(target, tmp_path):
    proto = model("(float[1] x) => (y) { y = Expand(x, size) }", size=np.int64([1 << 23]))
    onnx.save(proto, tmp_path / "model.onnx")
    request = message({"x": np.float32([1])}, parameters={"binary_data_output": True})
    with serving(tmp_path / "model.onnx", f"--{target}", "--client-timeout", 0.5) as server:
        files = Path(f"/proc/{server.process.pid}/fd")
        with closing(server.send("POST", INFER, request)) as connection:
            connection.sock.recv(1)
            while_open = len([*files.iterdir()])
            wait_until(lambda: len([*files.iterdir()]) < while_open)


def test_large_uploads_that_stall_are_limited(target, counter):
    size = 3 << 20
    with serving(counter, f"--{target}", "--max-body", size) as server, ExitStack() as stalled:
        for _ in range(17):
            stalled.enter_context(server.stall(INFER, size, b" " * (size - 1)))
        wait_until(lambda: server.metric('requests_total{status="503"}'))
        assert server.post(INFER, counting(1))


def test_a_full_queue_refuses_and_a_client_that_leaves_cancels_its_work(target, counter):
    with serving(counter, f"--{target}", "--max-queue", 3) as server:
        connections = []
        for count in (ENDLESS, ENDLESS, 2):
            connections.append(server.send("POST", INFER, counting(count)))
            server.wait_for("queued_requests", len(connections))
        assert "queue is full" in server.refusal(INFER, counting(1), 503)
        running, waiting, patient = connections
        waiting.close()
        running.close()
        assert tensors_in(answer_on(patient)[1]) == [1]
        assert server.metric('requests_total{status="499"}') == 2


def test_sigterm_answers_what_was_admitted(target, counter):
    with serving(counter, f"--{target}") as server:
        running = server.send("POST", INFER, counting(ENDLESS))
        server.wait_for("queued_requests", 1)
        waiting = server.send("POST", INFER, counting(2))
        server.wait_for("queued_requests", 2)
        server.process.terminate()
        wait_until(lambda: server.ask("GET", "/v2/health/ready")[0] == 503)
        assert "shutting down" in server.refusal(INFER, counting(1), 503)
        running.close()
        assert tensors_in(answer_on(waiting)[1]) == [1]
        assert (server.process.wait(60), server.log()) == (0, "")


def test_sigterm_gives_up_on_work_that_does_not_end(target, counter):
    with serving(counter, f"--{target}", "--drain-timeout", 0.2) as server:
        running = server.send("POST", INFER, counting(ENDLESS))
        server.wait_for("queued_requests", 1)
        server.process.terminate()
        assert (answer_on(running)[0], server.process.wait(60)) == (503, 0)


# The server, with an operator that fails as its input says.
FAILING = """
import sys, graphkiln
from graphkiln._serve.server import main
ERRORS = {5: graphkiln.SystemFailure, 6: ZeroDivisionError, 7: graphkiln.DeviceLost}
def fail(inputs, outputs, attributes):
    outputs[0][...] = inputs[0]
    if error := ERRORS.get(inputs[0].max()):
        raise error("a private cause")
graphkiln.register_operator("example", "Fail", shapes=lambda inputs, _: inputs, host=fail)
main(sys.argv[1:])
"""


def test_only_a_lost_device_ends_the_server(target, counter, tmp_path):
    path = tmp_path / "failing.onnx"
    onnx.save(model("(float[n] x) => (float[n] y) { y = example.Fail(x) }"), path)

    def fail(number):
        request = message({"x": np.float32([number])})
        return server.refusal("/v2/models/failing/infer", request, 500)

    with serving(path, counter, f"--{target}", command=[sys.executable, "-c", FAILING]) as server:
        assert "a private cause" in fail(5)
        assert "ZeroDivisionError" in fail(6)
        assert "ZeroDivisionError" in server.log()
        assert "private" not in server.log()
        running = server.send("POST", INFER, counting(ENDLESS))
        server.wait_for("queued_requests", 1)
        assert "a private cause" in fail(7)
        assert (answer_on(running)[0], server.process.wait(60)) == (500, 3)
