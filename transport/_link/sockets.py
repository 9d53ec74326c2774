"""Addresses, tokens, and non-blocking sockets up to the end of the handshake."""

import contextlib
import copy
import enum
import errno
import ipaddress
import os
import socket
import ssl
from typing import TypeVar

import anyio
import psutil

from .._runtime import AuthError, NobodyListens, PeerLost, TransportError, descriptors, fault_point, in_thread
from . import tls as _tls
from . import users, wire

T = TypeVar("T")
_LEFT = "it closed the connection during the handshake"


def job_token(token: str | bytes | None) -> bytes:
    value = os.environ.get("RL_BRIDGE_TOKEN", "") if token is None else token
    if not isinstance(value, str | bytes):
        raise TypeError(f"token must be a string, not {type(value).__name__}")
    return value.encode() if isinstance(value, str) else value


def parse(address: str) -> tuple[str, int]:
    host, colon, port = address.strip().rpartition(":") if isinstance(address, str) else ("", "", "")
    bracketed = host.startswith("[") and host.endswith("]")
    valid_host = "/" not in host and (bracketed or ":" not in host)
    if not (colon and valid_host and port.isascii() and port.isdigit() and int(port) < 65536):
        raise ValueError(f"{address!r} is not an address: write host:port, or [host]:port for IPv6")
    return (host[1:-1] if bracketed else host) or "127.0.0.1", int(port)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def resolve(host: str) -> list[tuple[socket.AddressFamily, str]]:
    with contextlib.suppress(ValueError):
        return [(socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET, host)]
    found = await in_thread(lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    return sorted({(family, str(address[0])) for family, *_, address in found})


async def bind(address: str, token: bytes) -> tuple[socket.socket, str]:
    """A listening socket, and the address at which peers reach it."""
    host, port = parse(address)
    try:
        family, host = (_of_interface(host) or await resolve(host))[0]
        ip = ipaddress.ip_address(host)
        if not ip.is_loopback and not token:
            raise AuthError(f"listening on {address} needs a job token: pass token= or set RL_BRIDGE_TOKEN")
        sock = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise type(error)(error.errno, f"cannot listen on {address}: {error.strerror}") from None
    descriptors.own(sock).setblocking(False)
    return sock, join(_own_host(family) if ip.is_unspecified else host, sock.getsockname()[1])


def _of_interface(name: str) -> list[tuple[socket.AddressFamily, str]]:
    """The addresses of the interface of this name, IPv4 first, if there is one."""
    entries = [
        e for e in psutil.net_if_addrs().get(name, ()) if e.family in (socket.AF_INET, socket.AF_INET6)
    ]
    return sorted((e.family, e.address) for e in entries if not ipaddress.ip_address(e.address).is_link_local)


def _own_host(family: socket.AddressFamily) -> str:
    """The first address that other hosts could use, for a listener on every interface."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    for name, addresses in psutil.net_if_addrs().items():
        for entry in addresses:
            if name in up and entry.family == family:
                ip = ipaddress.ip_address(entry.address)
                if not (ip.is_loopback or ip.is_link_local):
                    return entry.address
    return "::1" if family == socket.AF_INET6 else "127.0.0.1"


def prepare(sock: socket.socket) -> socket.socket:
    descriptors.own(sock).setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)  # a child that C code has forked may hold a copy
    sock.close()


async def dial(
    address: str, service: enum.IntEnum, token: bytes, patience: float, peer: str, ticket: bytes = b""
) -> socket.socket:
    """A connected socket whose peer has proved the token, or without one is of the same user."""
    fault_point("link.dialing", service)
    with anyio.move_on_after(patience):
        try:
            tls = _tls.configured()
            sock = await _connect(*parse(address))
            try:
                if tls:
                    sock = tls.wrap(sock, listening=False)
                    await secure(sock)
                await converse(sock, wire.dial(service, token))
                if not token and (uid := users.stranger(sock)) is not None:
                    raise wire.other_user(uid)
                if service == wire.Service.STREAM:
                    sock.sendall(ticket)
                    await read(sock, 1)
            except BaseException:
                sock.close()
                raise
        except ConnectionRefusedError:
            raise NobodyListens(f"cannot reach {peer}: nothing listens there") from None
        except (OSError, TransportError) as error:
            raise explained(error, f"cannot reach {peer}") from None
        return sock
    raise PeerLost(f"cannot reach {peer}: no answer within {patience:g} s", silent=True)


def explained(error: Exception, context: str) -> TransportError:
    if descriptors.ran_out(error):
        error = descriptors.shortage("this process", descriptors.limit())
    longer = copy.copy(error) if isinstance(error, TransportError) else PeerLost()
    longer.args = (f"{context}: {error}",)
    return longer


async def _connect(host: str, port: int) -> socket.socket:
    code = errno.EHOSTUNREACH
    for family, ip in await resolve(host):
        with contextlib.ExitStack() as cleanup:
            sock = prepare(cleanup.enter_context(socket.socket(family)))
            code = sock.connect_ex((ip, port))
            if code == errno.EINPROGRESS:
                await anyio.wait_writable(sock)
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if not code and sock.getsockname() == sock.getpeername():
                code = errno.ECONNREFUSED  # TCP joins a socket to itself when it draws the closed port
            if not code:
                cleanup.pop_all()
                return sock
    raise OSError(code, os.strerror(code))


async def secure(sock: ssl.SSLSocket) -> None:
    while True:
        try:
            return sock.do_handshake()
        except ssl.SSLWantReadError:
            await anyio.wait_readable(sock)
        except ssl.SSLWantWriteError:
            await anyio.wait_writable(sock)
        except ssl.SSLError as error:
            raise _tls.handshake_failure(error) from None


async def expect_tls(sock: socket.socket) -> None:
    """Refuse a dialer that does not start with TLS, before any memory is spent on it."""
    await anyio.wait_readable(sock)
    first = sock.recv(1, socket.MSG_PEEK)
    if first == wire.MAGIC[:1]:
        sock.sendall(wire.TLS_ALERT)
        raise wire.tls_on_one_side(here=True)
    if first != wire.TLS_HELLO:
        raise wire.stranger() if first else PeerLost(_LEFT)


async def let_go(sock: socket.socket) -> None:
    """Give a refused peer a moment to read why: closing over its unread bytes would reset the connection."""
    with anyio.move_on_after(1), contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
        while True:
            await anyio.wait_readable(sock)
            if not socket.socket.recv(sock, 4096):
                return


async def converse(sock: socket.socket, handshake: wire.Handshake[T]) -> T:
    reply = None
    while True:
        try:
            step = next(handshake) if reply is None else handshake.send(reply)
        except StopIteration as done:
            result: T = done.value
            return result
        if isinstance(step, int):
            reply = await read(sock, step)
        else:
            sock.sendall(step)  # a few bytes into an empty buffer never block
            reply = None


async def read(sock: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        try:
            more = sock.recv(count - len(data))
        except BlockingIOError:
            await anyio.wait_readable(sock)
            continue
        if not more:
            raise PeerLost(_LEFT)
        data += more
    return data
