"""What a sample takes for granted: names such as `url`, and a live peer. A sample that is complete needs no entry.

An entry is keyed by the page, and by some text that exactly one of its samples has.
"""

import asyncio
import os
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import resilience
import rl_bridge
import transport
from rl_bridge.blocking import Coordinator, Publisher, Subscriber
from tests.etcd import Etcd, free_ports
from tests.procs import until
from tests.rl_bridge.engines import toy_engine

from . import pages

NOT_RUN = {
    ("trainers.md", "train_step()"): "needs Megatron's ranks; tests/rl_bridge/trainers covers it",
    ("trainers.md", "names=names"): "the same, and they read their table from this sample",
    ("getting-started.md", "in subscriber:"): "it runs beside the sample before it",
    ("frameworks.md", "synced("): "needs TRL; tests/frameworks covers it",
    ("engines.md", "WeightTransferTrainerFactory"): "needs vLLM; tests/engines covers that interface",
}
PRELUDES = {}


class Done(BaseException):
    """Ends a sample that would serve for ever."""


class Scene:
    def __init__(self, code, names, stack):
        self.code, self.names, self.enter = code, names, stack.enter_context
        self._peers, self._checks = [], []

    def give(self, **names):
        self.names.update(names)

    def replace(self, old, new):
        """For an address or a size that cannot be had here."""
        assert old in self.code, f"the sample no longer has {old!r}"
        self.code = self.code.replace(old, new)

    def meanwhile(self, peer):
        pool = ThreadPoolExecutor(1)
        self._peers.append(pool.submit(peer))
        pool.shutdown(wait=False)

    def afterwards(self, check):
        self._checks.append(check)

    def finish(self):
        for peer in self._peers:
            peer.result(60)
        for check in self._checks:
            assert check(), "the sample has run, but has not done what its prelude expects"

    def job(self):
        """Starts a coordinator, and gives the names that nearly every page uses."""
        url = self.enter(Coordinator()).url
        self.give(url=url, rank=0, n=1, m=1, step=7, token=None, rl_bridge=rl_bridge, resilience=resilience)
        self.give(Publisher=Publisher, Subscriber=Subscriber, torch=torch)
        return url

    def trainer(self, url, weights):
        publisher = self.enter(Publisher(url, linger=0, lease=60))
        publisher.publish(weights, 1)
        return publisher

    def setenv(self, **variables):
        self.enter(mock.patch.dict(os.environ, variables))


def prelude(page, text):
    return lambda function: PRELUDES.setdefault((page, text), function)


def _stop(*args):
    raise Done


def _linear():
    return torch.nn.Linear(3, 2)


def _same(first, second):
    return lambda: torch.equal(first.weight, second.weight)


def _free_address():
    return f"127.0.0.1:{free_ports(1)[0]}"


@prelude("README.md", "launched(host=True)")
def _(scene):
    url, model, theirs = f"tcp://{_free_address()}", _linear(), _linear()

    def generator():
        with Subscriber(url, theirs) as subscriber:
            assert list(subscriber)[-1] == 1

    scene.setenv(RL_BRIDGE_URL=url)
    scene.give(model=model, steps=2, train_step=model.reset_parameters)
    scene.meanwhile(generator)
    scene.afterwards(_same(model, theirs))


@prelude("README.md", "Subscriber(weights=model")
def _(scene):
    url, model, theirs = scene.enter(Coordinator()).url, _linear(), _linear()
    scene.trainer(url, theirs).finish()
    scene.setenv(RL_BRIDGE_URL=url)
    scene.give(model=model, generate=lambda: None)
    scene.afterwards(_same(model, theirs))


@prelude("getting-started.md", "Publisher(**place)")
def _(scene):
    """The trainer is one rank, beside the page's own generator."""
    host, port = _free_address().split(":")
    scene.setenv(
        RANK="0", WORLD_SIZE="1", MASTER_ADDR=host, MASTER_PORT=port, RL_BRIDGE_URL=f"tcp://{_free_address()}"
    )
    printed, generator = [], pages.samples(pages.ROOT / "docs/getting-started.md")[1].code
    scene.meanwhile(lambda: exec(generator, {"print": printed.append}))
    scene.afterwards(lambda: [line.split()[1] for line in printed] == ["0", "1", "2"])


@prelude("api.md", "subscriber.sync(min_version=7")
def _(scene):
    peer = scene.enter(Subscriber(scene.job(), _linear(), lease=60))  # the source once the trainer has left
    scene.give(weights=_linear())
    scene.meanwhile(lambda: peer.sync(timeout=60))
    scene.afterwards(lambda: scene.names["version"] == 7)


@prelude("transport.md", "async for message in receiver")
def _(scene):
    address, printed = _free_address(), []

    async def send():
        try:
            async with transport.connect(address) as sender:
                await sender.send({"w": torch.ones(2)}, meta={"step": 3})
        except transport.PeerLost:
            return False  # the sample is not listening yet
        return True

    scene.replace("127.0.0.1:7000", address)
    scene.give(transport=transport, print=lambda *values: printed.append(values))
    scene.meanwhile(lambda: until(lambda: asyncio.run(send())))
    scene.afterwards(lambda: scene.names.pop("print") and printed == [(3, (2,))])


@prelude("transport.md", 'transport.connect("127.0.0.1:7000")')
def _(scene):
    addresses, messages = [], []

    async def receive():
        async with transport.listen() as listener:
            addresses.append(listener.address)
            async with await listener.accept(timeout=60) as receiver:
                messages.extend([message async for message in receiver])

    scene.meanwhile(lambda: asyncio.run(receive()))
    scene.replace("127.0.0.1:7000", until(lambda: addresses)[0])
    scene.give(transport=transport, w=torch.ones(2))
    scene.afterwards(lambda: len(messages) == 1)


@prelude("trainers.md", "publisher.publish(model, version=step)")
def _(scene):
    scene.job()
    scene.give(model=_linear())


@prelude("trainers.md", "reference.sync()")
def _(scene):
    scene.job()
    copies = {"rollout_model": "policy", "reference_model": "policy", "value_model": "critic"}
    given = {name: _linear() for name in [*copies, "policy", "critic"]}
    scene.give(**given)
    scene.afterwards(lambda: all(torch.equal(given[a].weight, given[b].weight) for a, b in copies.items()))


@prelude("trainers.md", "peft.get_peft_model")
def _(scene):
    import peft

    scene.job()
    scene.give(peft=peft, base=torch.nn.Sequential(_linear()), config=peft.LoraConfig(target_modules=["0"]))


@prelude("trainers.md", "fp8_destinations(shards)")
def _(scene):
    scene.job()
    scene.give(shards={"w": rl_bridge.Shard(torch.ones(100, 130), (300, 130), (100, 0))}, name="w")


@prelude("models.md", "on_group_change=changed")
def _(scene):
    from tests.rl_bridge.models import tiny

    model = tiny.model("llama")
    scene.trainer(scene.job(), model)
    scene.replace("world_size=8", "world_size=1")
    scene.give(config=model.config, prompts=[[1, 5]])
    scene.afterwards(lambda: [len(tokens) for tokens in scene.names["completions"]] == [64])


@prelude("faults.md", "def allocate(view)")
def _(scene):
    full, decoded = torch.rand(1, 4096).expand(4096, 4096), []

    def decode_step(weights, rank, world_size):
        decoded.append(weights["q_proj.weight"].tensor)
        raise Done

    scene.trainer(scene.job(), {"q_proj.weight": full})
    scene.replace("world_size=8, min_world_size=6", "world_size=1, min_world_size=1")
    scene.give(decode_step=decode_step, abort_collectives=lambda view: None, YourCollectiveError=LookupError)
    scene.afterwards(lambda: torch.equal(*decoded, full))


@prelude("launching.md", "rl_bridge.Coordinator(")
def _(scene):
    scene.give(rl_bridge=rl_bridge)


@prelude("launching.md", "etcd://")
def _(scene):
    scene.replace("10.0.0.1:2379,10.0.0.2:2379,10.0.0.3:2379", scene.enter(Etcd()).nodes[0].address)
    scene.give(weights=_linear(), token=None)


@prelude("faults.md", "job.watch()")
def _(scene):
    url = scene.job()
    for rank in range(4):
        scene.enter(Subscriber(url, _linear(), group="gen-0", rank=rank, world_size=4, linger=0, lease=60))
    scene.give(print=lambda *values: _stop() if "ECC errors" in str(values[1]) else None)
    scene.afterwards(lambda: scene.names.pop("print"))


@prelude("engines.md", "replicas.push(update)")
def _(scene):
    """There is no vLLM here, so the server is a stand-in."""
    url, weights = scene.job(), toy_engine.checkpoint(1)
    server = scene.enter(toy_engine.ToyServer())
    scene.replace("http://127.0.0.1:8000", server.url)
    scene.give(publisher=scene.enter(Publisher(url)), model=weights)
    scene.afterwards(lambda: server.holds(weights))


@prelude("contributing.md", "class Pigeon")
def _(scene):
    Path("pigeon_post.py").write_text(scene.code)


@prelude("contributing.md", "class Periscope")
def _(scene):
    """Installs both samples as the page says, for the one that follows."""
    text = (pages.ROOT / "docs/contributing.md").read_text()
    groups = tomllib.loads(text.split("```toml")[1].split("```")[0])["project"]["entry-points"]
    [(group, points)] = groups.items()
    Path("periscope.py").write_text(scene.code)
    (info := Path("pigeon_post-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: pigeon-post\nVersion: 1\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map("=".join, points.items())]))
    sys.path.insert(0, os.getcwd())


@prelude("ntp.md", "models.trainable")
def _(scene):
    from tests.rl_bridge.models import tiny

    model = tiny.model("llama")
    scene.replace("degrees=(8, 8)", "degrees=(1,)")
    scene.give(
        url=scene.job(), replica=0, rank=0, steps=2, config=model.config, load_weights=model.state_dict
    )
    scene.give(batch_for=lambda step: torch.randint(50, (64, 4)))
    scene.afterwards(lambda: scene.names["trainer"].steps == 2)


@prelude("ntp.md", "class Mlp")
def _(scene):
    scene.give(url=scene.job())
    scene.afterwards(lambda: scene.names["trainer"].steps == 1)
