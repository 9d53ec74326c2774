"""This process's place in a job that torchrun or Slurm has started."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Iterator
from typing import TypedDict

from resilience._membership.store import SCHEME, check_url, is_etcd
from transport._link import job_token, join, parse

from .coordinator import Coordinator

_PORT = 29600


class Place(TypedDict):
    """Keyword arguments for a `Publisher` or a `Subscriber`."""

    url: str
    rank: int
    world_size: int
    token: str | bytes | None
    address: str | None


@contextlib.contextmanager
def launched(
    url: str | None = None, *, host: bool = False, token: str | bytes | None = None
) -> Iterator[Place]:
    """Read the rank and the world size from the environment. With `host`, rank 0 runs the coordinator.

    The URL is `url`, or RL_BRIDGE_URL, or port 29600 of the launcher's first node.
    """
    rank, world_size, alone = _ranks()
    private = alone and not job_token(token)  # without a token, only loopback may be bound
    url = (
        url
        or os.environ.get("RL_BRIDGE_URL")
        or SCHEME + join("127.0.0.1" if private else _first_node(), _PORT)
    )
    check_url(url)
    with contextlib.ExitStack() as stack:
        address = None
        if not is_etcd(url):
            name, port = parse(url.removeprefix(SCHEME))
            anywhere, loops_back = _wildcard(name) if job_token(token) else (None, False)
            if host and rank == 0:
                stack.enter_context(Coordinator(join(anywhere or name, port), token=token)._front.entered())
            if anywhere and loops_back and not os.environ.get("RL_BRIDGE_ADDRESS"):
                address = join(anywhere, 0)
        yield Place(url=url, rank=rank, world_size=world_size, token=token, address=address)


def _ranks() -> tuple[int, int, bool]:
    """The rank, the world size, and whether all ranks are on this node. torchrun's word beats Slurm's."""
    if "RANK" in os.environ:
        size = _number("WORLD_SIZE")
        return (
            _number("RANK"),
            size,
            _number("LOCAL_WORLD_SIZE", default=0) == size or _first_node() == "localhost",
        )
    if "SLURM_PROCID" in os.environ:
        size = _number("SLURM_STEP_NUM_TASKS", default=_number("SLURM_NTASKS", default=1))
        return (
            _number("SLURM_PROCID"),
            size,
            _number("SLURM_STEP_NUM_NODES", default=_number("SLURM_NNODES", 1)) == 1,
        )
    return 0, 1, True


def _number(name: str, default: int | None = None) -> int:
    value = os.environ.get(name, "").strip()
    if not value and default is not None:
        return default
    if not value.isdecimal():
        raise ValueError(f"the launcher's {name} should be a whole number, but it is {value or 'not set'}")
    return int(value)


def _first_node() -> str:
    if master := os.environ.get("MASTER_ADDR"):
        return master.strip("[]")
    if nodes := os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST"):
        return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[
            0
        ]  # "gpu[07-09,12],x" starts with gpu07
    return socket.gethostname()


def _wildcard(name: str) -> tuple[str | None, bool]:
    """For a host name: every interface of its family, and whether the name leads to loopback here.

    Debian gives a host's own name the address 127.0.1.1, which other hosts could not use.
    """
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return None, False
    if name == "localhost":
        return None, False
    try:
        found = min(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM), key=lambda entry: entry[0])
    except OSError as error:
        raise ValueError(
            f"cannot resolve the coordinator's host {name!r} ({error}); set RL_BRIDGE_URL"
        ) from None
    ip = ipaddress.ip_address(found[4][0])
    return "::" if ip.version == 6 else "0.0.0.0", ip.is_loopback
