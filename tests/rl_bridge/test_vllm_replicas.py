"""The trainer's side against stand-in HTTP servers that misbehave. The real vLLM is in tests/engines/vllm."""

import contextlib
import http.server
import json
import socket
import threading
import time

import pytest
import torch

from resilience._agreement import delivery
from rl_bridge.blocking import Publisher, Subscriber
from rl_bridge.vllm import Replicas
from rl_bridge.vllm._server import Server
from tests.procs import until

FRESH = dict.fromkeys(["setup", "applied", "error"]) | {
    "joined": False,
    "updating": False,
    "staged": False,
    "bytes_fetched": 0,
}
SOUND = {"/collective_rpc": {"results": [FRESH]}, "/is_paused": {"is_paused": False}}


@pytest.fixture
def serve():
    """Starts a server that gives these answers by route, and returns its URL and the routes that it was asked."""
    with contextlib.ExitStack() as stack:

        def start(answers, before=lambda route: None):
            class Handler(http.server.BaseHTTPRequestHandler):
                def do_POST(self):
                    self.rfile.read(int(self.headers.get("Content-Length", 0)))
                    asked.append(route := self.path.partition("?")[0])
                    before(route)
                    self.send_response(200)
                    self.end_headers()
                    self.wfile.write(json.dumps(answers.get(route, {})).encode())

                do_GET = do_POST

            asked, server = [], stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"http://127.0.0.1:{server.server_port}", asked

        yield start


@pytest.mark.parametrize(
    "odd", [{"/collective_rpc": {}}, {"/collective_rpc": {"results": []}}, {"/is_paused": None}]
)
def test_an_odd_answer_fails_only_its_own_server(url, serve, odd):
    (bad, _), (good, asked) = serve(SOUND | odd), serve(SOUND)
    with Publisher(url, lease=30) as publisher:
        report = Replicas([bad, good]).push(publisher.publish({"w": torch.ones(2)}, 1))
    assert (report.delivered, list(report.dropped)) == ([good], [bad])
    assert asked[-1] == "/resume"


def test_a_server_is_not_lost_while_another_group_joins(url, serve, monkeypatch):
    weights, stands = {"w": torch.ones(2)}, delivery._stands
    with contextlib.ExitStack() as stack:

        def join(route):
            if route == "/pause":
                # Draws out the moment in which the publisher's table of groups is half built.
                monkeypatch.setattr(delivery, "_stands", lambda *args: time.sleep(0.2) or stands(*args))
                for name in map(str, range(4)):
                    stack.enter_context(Subscriber(url, weights, group=name, lease=30, linger=0))
                publisher.wait_for(5, timeout=30)
            elif route == "/init_weight_transfer_engine":
                stack.enter_context(Subscriber(url, weights, group=server, lease=30, linger=0))
                publisher.wait_for(1, timeout=30)

        publisher = stack.enter_context(Publisher(url, lease=30, linger=0))
        server, _ = serve(SOUND, join)
        report = Replicas(server).push(publisher.publish(weights, 1))
        monkeypatch.undo()
    assert (report.delivered, report.dropped) == ([server], {})


@pytest.mark.parametrize("stall", ["sending", "headers", "body", "tls"])
def test_a_call_can_be_given_up_wherever_a_server_stalls(stall):
    peers = []

    def check():
        if peers:
            raise LookupError("given up")
        peers.append(listener.accept()[0])
        starts = {"headers": b"HTTP/1.1 200 OK\r\n", "body": b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n{"}
        peers[0].sendall(starts.get(stall, b""))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = Server(f"{'https' if stall == 'tls' else 'http'}://127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(LookupError, match="given up"):
            server.call(
                "/pause", "x" * (32 << 20) if stall == "sending" else {}, time.monotonic() + 20, check
            )
        with peers[0]:
            if stall == "tls":  # a handshake ends with its peer, or at the deadline
                peers[0].close()
            until(lambda: not any(t.name == "rl-bridge-vllm-call" for t in threading.enumerate()), 10)
