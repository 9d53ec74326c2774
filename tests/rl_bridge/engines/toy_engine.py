"""A stand-in for an inference engine: a loader in the real ones' style, behind vLLM's routes, in this process.

The workers, subscribers and sockets are real. The real engines are in tests/engines.
"""

import contextlib
import http.server
import json
import threading

import torch

from rl_bridge._engines import Engine, Model, Worker

SHAPES = {"embed_tokens": (10, 4), "q": (8, 4), "k": (4, 4), "o": (4, 8), "norm": (4,), "lm_head": (10, 4)}


def checkpoint(seed, **changes):
    generator = torch.Generator().manual_seed(seed)
    weights = {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()} | changes
    return {f"{name}.weight": tensor for name, tensor in weights.items() if tensor is not None}


class Toy(torch.nn.Module):
    """One of two tensor-parallel ranks. It passes over names that it does not know, as SGLang does."""

    def __init__(self, rank, tied=False):
        super().__init__()
        self.rank, self.tied = rank, tied
        shapes = {"embed_tokens": (6, 4), "qk": (6, 4), "o": (4, 4), "norm": (4,), "lm_head": (6, 4)}
        for name, shape in shapes.items():
            self.register_parameter(name, torch.nn.Parameter(torch.ones(shape), requires_grad=False))
        self.lm_head = self.embed_tokens if tied else self.lm_head
        self.register_buffer("norm_plus_one", torch.ones(4))

    def load_weights(self, weights):
        rank = self.rank
        for name, weight in weights:
            match name.removesuffix(".weight"):
                case "embed_tokens" | "lm_head" as table if table != "lm_head" or not self.tied:
                    rows = weight[6 * rank : 6 * rank + 6]
                    getattr(self, table)[: len(rows)].copy_(rows)
                    getattr(self, table)[len(rows) :].fill_(0)
                case "q":
                    self.qk[:4].copy_(weight.narrow(0, 4 * rank, 4))
                case "k":
                    self.qk[4:] = weight.chunk(2)[rank]
                case "o":
                    self.o.data.copy_(weight.t()[4 * rank : 4 * rank + 4].to(self.o.device))
                case "norm":
                    self.norm.copy_(weight)
                    torch.add(self.norm, 1, out=self.norm_plus_one)


class ToyModel(Model):
    def __init__(self, module, in_place=True):
        self.module, self.in_place, self.ties_head = module, in_place, getattr(module, "tied", False)
        self.loaded, self.failure, self.repack = [], None, lambda module: None

    def tracing(self):
        return contextlib.nullcontext()

    def begin(self):
        pass

    def finish(self, weights, settled):
        if self.failure:
            raise self.failure
        self.loaded = [name for name, _ in weights]
        self.module.load_weights(weights)
        self.repack(self.module)


class ToyEngine(Engine):
    def __init__(self, *models):
        self.all, self.sleeping, self.discarded = models, frozenset(), False

    def models(self):
        return self.all

    def asleep(self):
        return self.sleeping

    def lost(self, parameter):
        return self.discarded

    def details(self):
        return {"partial": False}

    def updating(self):
        return contextlib.nullcontext()


class ToyServer(contextlib.AbstractContextManager):
    """`broken` maps a route to a status code, or to any other answer to give in place of the right one."""

    def __init__(self, make=lambda rank: [ToyModel(Toy(rank))], ranks=2, port=0):
        self.engines = [ToyEngine(*make(rank)) for rank in range(ranks)]
        self.workers = [Worker(engine) for engine in self.engines]
        self.paused, self.version, self.pauses, self.broken = False, None, 0, {}
        self._turn = threading.Lock()
        toy = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
                route = self.path.partition("?")[0]
                answer = toy.broken[route] if route in toy.broken else toy._answer(route, body)
                self.send_response(answer if isinstance(answer, int) else 200)
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            do_GET = do_POST

            def log_message(self, *args):
                pass

        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.port = self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self._http.shutdown()
        self._http.server_close()
        with self._turn:
            for worker in self.workers:
                worker.discard()

    def _answer(self, route, body):
        match route:
            case "/collective_rpc":
                return {"results": self.ask(*body["args"])}
            case "/pause" | "/resume":
                self.paused = route == "/pause"
                self.pauses += self.paused
            case "/update_weight_version":
                self.version = int(body["new_version"])
        return {"is_paused": self.paused, "world_size": len(self.workers)}

    def ask(self, command):
        with self._turn:
            return [worker.answer(command) for worker in self.workers]

    def sleep(self, level):
        self.paused = True
        with self._turn:
            for engine, worker in zip(self.engines, self.workers, strict=True):
                engine.sleeping = frozenset({"weights", "kv_cache"})
                if level > 1:
                    worker.discard()
                    engine.discarded = True
                    for parameter in engine.all[0].module.parameters():
                        parameter.fill_(torch.nan)

    def wake(self, *tags):
        for engine in self.engines:
            engine.sleeping -= set(tags or engine.sleeping)
        self.paused = bool(self.engines[0].sleeping)

    def holds(self, weights):
        """Whether every rank has what its loader makes of the full tensors."""
        for engine in self.engines:
            live = engine.all[0].module
            expected = Toy(live.rank, live.tied)
            expected.load_weights(weights.items())
            if not all(map(torch.equal, live.state_dict().values(), expected.state_dict().values())):
                return False
        return True
