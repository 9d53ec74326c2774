"""Trying each backend between two child processes, on one host or two. No backend's code runs in the caller's."""

import math
import os
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Annotated, Literal

import anyio
import msgspec
import torch

import transport
from transport._link import NoBackendWorks, registry, tls
from transport.backends import active_rdma_ports, why_no_rdma

from .procs import ChildError, Parent, Supervisor

_ROUNDS = 3  # the first warms the link
_BEYOND_THE_WINDOW = 48 << 20  # a channel takes no message this large until `recv` is called


class Host(msgspec.Struct):
    tls: bool
    gpus: int
    rdma_ports: list[str]
    rdma_problem: str | None
    """Why RDMA will not work, although a port is active."""

    def device(self, index: int) -> str:
        return f"cuda:{index % self.gpus}" if self.gpus else "cpu"

    def notes(self, names: Sequence[str]) -> Iterator[str]:
        if self.tls:
            exposed = ", ".join(n for n in names if n in registry.BUILT_IN and not registry.load(n).private)
            yield "TLS is on." + (f" Not encrypted, and used only where named: {exposed}" if exposed else "")
        if self.rdma_problem:
            yield f"RDMA will not work: {self.rdma_problem}"
        elif self.rdma_ports:
            yield f"Active RDMA ports: {', '.join(self.rdma_ports)}"


class Finding(msgspec.Struct):
    backend: str
    status: Literal["ok", "unavailable", "failed"]
    """`unavailable`: it declined to open. `failed`: it crashed, hung, broke off or delivered other bytes."""
    device: str
    gigabytes_per_second: float | None = None
    reason: str | None = None
    chosen: str | None = None
    """The backend that the link used, which for `auto` is news."""

    def line(self, width: int) -> str:
        through = f", through {self.chosen}" if self.backend == "auto" else ""
        detail = self.reason or f"{self.gigabytes_per_second:.2f} GB/s on {self.device}{through}"
        return f"{self.backend:<{width}}  {self.status:<11}  {detail}"


class _End(msgspec.Struct):
    address: str
    backend: str
    device: str
    lease: float


class _Plan(msgspec.Struct):
    """The sender's first message. Without bytes it is only a greeting, or a farewell."""

    nbytes: Annotated[int, msgspec.Meta(ge=0, le=1 << 32, multiple_of=8)] = 0
    last: bool = False


def backends() -> list[str]:
    return sorted(registry.known())


def between_hosts() -> list[str]:
    """What is worth trying on a link to another host."""
    return ["auto", *(n for n in backends() if n not in registry.BUILT_IN or not registry.load(n).same_host)]


def look_around(supervisor: Supervisor) -> Host:
    return supervisor.start("the check of TLS, GPUs and RDMA", _look_around).recv(Host)


def examine(
    supervisor: Supervisor, host: Host, names: Sequence[str], nbytes: int, timeout: float, peer: str | None
) -> Iterator[Finding]:
    """Without the address of a `peer` that runs `serve`, each trial gets a receiver on this host."""
    if peer:
        _greet(supervisor, peer, timeout, _Plan())
    for name in names:
        finding = Finding(name, "failed", "cuda" if host.gpus else "cpu")
        deadline = time.monotonic() + timeout
        try:
            address = peer
            if not address:
                end = _End("127.0.0.1:0", name, host.device(1), timeout)
                address = supervisor.start("the receiver", _receive, end).recv(str, timeout=timeout)
            end = _End(address, name, host.device(0), timeout)
            sender = supervisor.start("the sender", _send, end, _Plan(nbytes))
            outcome = sender.recv(timeout=deadline - time.monotonic())
            sender.join(deadline - time.monotonic())
        except ChildError as error:
            finding.reason = str(error)
        except TimeoutError:
            finding.reason = f"it hung: the trial did not end within {timeout:g} s"
        else:
            if isinstance(outcome, str):
                finding.status, finding.reason = "unavailable", outcome
            else:
                finding.status, finding.chosen = "ok", outcome[0]
                finding.gigabytes_per_second = nbytes / outcome[1] / 1e9
        finally:
            supervisor.kill_all()
        yield finding
    if peer:
        _greet(supervisor, peer, timeout, _Plan(last=True))


def _greet(supervisor: Supervisor, peer: str, timeout: float, plan: _Plan) -> None:
    """A wrong address or token fails here once, and not as the fault of each backend."""
    supervisor.start(f"the link to {peer}", _send, _End(peer, "tcp", "cpu", timeout), plan).join(2 * timeout)


def serve(supervisor: Supervisor, host: Host, address: str, timeout: float) -> bool:
    """Receive another host's trials until its last, and say whether the receiver got through them all."""
    end, sound = _End(address, "auto", host.device(0), timeout), True
    while True:
        receiver = supervisor.start("the receiver", _receive, end)
        end.address = receiver.recv(str)  # so that a new receiver gets the same port
        if sound:
            print(f"On the other host, run: rl-bridge doctor --connect {end.address}", flush=True)
        try:
            receiver.join(math.inf)
            return sound
        except ChildError as error:
            print(f"error: {error}", file=sys.stderr)
            sound = False


def _look_around(parent: Parent) -> Host:
    """TLS files that cannot work fail here once, and not as the fault of each backend."""
    ports = active_rdma_ports()
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return Host(tls.configured() is not None, gpus, ports, why_no_rdma() if ports else None)


def _noise(nbytes: int, device: str) -> torch.Tensor:
    words = torch.empty(nbytes // 8, dtype=torch.int64)
    return words.random_(-(1 << 63), None, generator=torch.Generator().manual_seed(0)).to(device)


def _send(parent: Parent, end: _End, plan: _Plan) -> None:
    """Reports the backend and the seconds of the best round, or why the link does not open."""

    async def main() -> str | tuple[str, float]:
        data, seconds = _noise(plan.nbytes, end.device), []
        try:
            async with transport.connect(
                end.address, backend=end.backend, device=end.device, lease=end.lease
            ) as sender:
                await sender.send({}, meta=msgspec.to_builtins(plan))
                if plan.nbytes:
                    for _ in range(_ROUNDS):
                        data += 1  # so that no round can pass for another
                        start = time.perf_counter()
                        await sender.send({"data": data})
                        await sender.flush()
                        seconds.append(time.perf_counter() - start)
                    # The receiver takes this only if it has found the rounds right.
                    await sender.send({"verdict": data.new_zeros(_BEYOND_THE_WINDOW, dtype=torch.uint8)})
                return sender.backend, min(seconds, default=0.0)
        except NoBackendWorks as error:
            return error.reasons.get(end.backend, str(error))

    parent.send(_run(main))


def _receive(parent: Parent, end: _End) -> None:
    async def trial(receiver: transport.Receiver, nbytes: int) -> None:
        noise = _noise(nbytes, end.device)
        rounds = [~(noise + 1 + turn) for turn in range(_ROUNDS)]  # each byte is wrong until it is written
        for data in rounds:
            await receiver.recv(into={"data": data})
        if not all(torch.equal(data, noise + 1 + turn) for turn, data in enumerate(rounds)):
            raise ValueError("the bytes that arrived differ from those that were sent")

    async def main() -> None:
        async with transport.listen(
            end.address, backend=end.backend, device=end.device, lease=end.lease
        ) as listener:
            parent.send(listener.address)
            plan = _Plan()
            while not plan.last:
                async with await listener.accept() as receiver:
                    plan = msgspec.convert((await receiver.recv()).meta, _Plan)
                    if plan.nbytes:
                        await trial(receiver, plan.nbytes)
                    async for _ in receiver:
                        pass

    _run(main)


def _run(main: Callable[[], Awaitable[object]]) -> object:
    os.dup2(2, 1)  # UCX and NCCL log to stdout, where the report goes
    torch.set_num_threads(1)
    try:
        return anyio.run(main)
    except transport.PeerLost:
        time.sleep(1)  # the peer's own failure says more, so let it be reported first
        raise
