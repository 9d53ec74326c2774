"""Time a fetch over `nixl` against one bare NIXL read of as many bytes, and verify every byte."""

import functools
import os
import signal
import statistics
import time
from collections.abc import Iterator

import numpy
import torch

from bench import harness
from rl_bridge import blocking
from rl_bridge._tools.bench.harness import Bench, rest
from rl_bridge._tools.bench.report import Row
from rl_bridge._tools.procs import Child, Parent

_TENSORS, _ROUNDS, _WARM_UP = 16, 30, 5
_TARGET = 85
# The settings that the backend gives its own agent, which are also the fastest that we know for the bare one.
_TUNED = {"UCX_NET_DEVICES": "lo", "UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}


def _memory(nbytes: int) -> torch.Tensor:
    return torch.from_numpy(numpy.zeros(nbytes // 8, numpy.int64))  # on huge pages, as numpy asks for them


def _fill(memory: torch.Tensor, version: int) -> torch.Tensor:
    return torch.arange(version << 40, (version << 40) + len(memory), out=memory)


def _verify(memory: torch.Tensor, version: int, scratch: torch.Tensor) -> None:
    if not torch.equal(memory, _fill(scratch, version)):
        raise ValueError(f"version {version} arrived with wrong bytes")


def _named(memory: torch.Tensor) -> dict[str, torch.Tensor]:
    return {f"weight{index}": part for index, part in enumerate(memory.chunk(_TENSORS))}


def _trainer(parent: Parent, nbytes: int) -> None:
    memory = _memory(nbytes)
    with blocking.Coordinator() as job, blocking.Publisher(job.url, backend="nixl", delta=False) as publisher:
        parent.send(job.url)
        while version := parent.recv(int):
            publisher.publish(_named(_fill(memory, version)), version)
            parent.send(None)


def _generator(parent: Parent, nbytes: int) -> None:
    memory, scratch = _memory(nbytes), _memory(nbytes)
    with blocking.Subscriber(parent.recv(str), _named(memory), backend="nixl") as subscriber:
        parent.send(None)
        while version := parent.recv(int):
            started = time.perf_counter()
            staged = subscriber.fetch(version)
            seconds = time.perf_counter() - started
            staged.apply()
            _verify(memory, version, scratch)
            rest()
            parent.send(seconds)


def _agent(name: str, memory: torch.Tensor, *, serving: bool):
    """NIXL's own API. The source's thread and the reader's loop each spin on a core."""
    try:
        import nixl_cu13 as nixl
    except ImportError:
        import nixl_cu12 as nixl

    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=serving))
    agent.register_memory(memory)
    return agent


def _bare_source(parent: Parent, nbytes: int) -> None:
    agent = _agent("source", memory := _memory(nbytes), serving=True)
    parent.send((agent.get_agent_metadata(), memory.data_ptr()))
    while version := parent.recv(int):
        _fill(memory, version)
        parent.send(None)


def _bare_reader(parent: Parent, nbytes: int) -> None:
    agent, scratch = _agent("reader", memory := _memory(nbytes), serving=False), _memory(nbytes)
    metadata, address = parent.recv()
    agent.add_remote_agent(metadata)
    theirs = agent.get_xfer_descs([(address, nbytes, 0)], "DRAM")
    read = agent.initialize_xfer("READ", agent.get_xfer_descs(memory), theirs, "source")
    parent.send(None)
    while version := parent.recv(int):
        started, state = time.perf_counter(), agent.transfer(read)
        while state == "PROC":
            state = agent.check_xfer_state(read)
        seconds = time.perf_counter() - started
        _verify(memory, version, scratch)
        parent.send(seconds)


def _pair(bench: Bench, nbytes: int, serve, read, env: dict[str, str]) -> tuple[Child, Child]:
    source = bench.supervisor.start("the source", serve, nbytes, env=env)
    reader = bench.supervisor.start("the reader", read, nbytes, env=env)
    reader.send(source.recv())
    reader.recv()
    return source, reader


def _round(source: Child, reader: Child, version: int) -> float:
    source.send(version)
    source.recv()
    time.sleep(0.02)  # for the announcement to arrive
    reader.send(version)
    return reader.recv(float)


def _rows(name: str, env: dict[str, str], nbytes: int, bench: Bench) -> Iterator[Row]:
    """The two take turns on every round, since a machine's speed drifts within seconds."""
    ours, bare = [], []
    try:
        spinning, reader = _pair(
            bench, nbytes, _bare_source, _bare_reader, env | _TUNED | {"NIXL_LOG_LEVEL": "WARN"}
        )
        pair = _pair(bench, nbytes, _trainer, _generator, env)
        for version in range(1, 1 + _WARM_UP + _ROUNDS):
            bare.append(_round(spinning, reader, version))
            os.kill(spinning.pid, signal.SIGSTOP)
            ours.append(_round(*pair, version))
            os.kill(spinning.pid, signal.SIGCONT)
    finally:
        bench.supervisor.kill_all()
    ours, bare = ours[_WARM_UP:], bare[_WARM_UP:]
    bench.runs |= {f"{name}: fetch": ours, f"{name}: bare": bare}
    rate, best = (nbytes / statistics.median(seconds) / 1e9 for seconds in (ours, bare))
    detail = f"{rate:.2f} GB/s against {best:.2f}"
    yield Row(f"a fetch over a bare read, {name}", 100 * rate / best, "%", detail, "at least", _TARGET)


_PATHS = {"tcp": ("over TCP", {"UCX_TLS": "tcp"}), "host": ("on one host", {})}


def main() -> None:
    parser = harness.parser("bench.nixl", __doc__, _PATHS)
    parser.add_argument("--megabytes", type=int, default=256, help="the size of the model, in MiB")
    args = parser.parse_args()
    nbytes = max(args.megabytes, 1) << 20
    rows = {key: functools.partial(_rows, *path, nbytes) for key, path in _PATHS.items()}
    heading = f"{nbytes >> 20} MiB in {_TENSORS} tensors, from 1 trainer to 1 generator"
    harness.run(args, heading, rows, preload=[__name__], env={"OMP_NUM_THREADS": "1"})


if __name__ == "__main__":
    from bench import nixl  # so that the children can import these functions by name

    nixl.main()
