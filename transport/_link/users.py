"""Which user is at the other end of a loopback connection. Without a job token, only one's own is admitted."""

import os
import socket
import struct

from .._runtime import PeerLost

_NETLINK_SOCK_DIAG, _BY_FAMILY, _REQUEST = 4, 20, 1
_HEADER = struct.Struct("IHHII")
_OWNER = struct.Struct("64xII")  # in an inet_diag_msg: the uid and the inode


def stranger(sock: socket.socket) -> int | None:
    """The peer's uid, if it is not ours."""
    ours, theirs = sock.getsockname()[:2], sock.getpeername()[:2]
    uid, inode = _asked(sock.family, theirs, ours) or _listed(sock.family, theirs, ours)
    if not inode:  # a socket that no process holds any more has no owner, and shows as root's
        raise PeerLost("it has closed the connection, or is on another host, which needs a job token")
    return None if uid == os.geteuid() else uid


def _asked(family: int, local: tuple[str, int], remote: tuple[str, int]) -> tuple[int, int] | None:
    """One look-up in the kernel. Sandboxes such as gVisor lack it."""
    addresses = b"".join(socket.inet_pton(family, host).ljust(16, b"\0") for host, _ in (local, remote))
    body = struct.pack("BBxxi", family, socket.IPPROTO_TCP, -1) + struct.pack("!HH", local[1], remote[1])
    body += addresses + struct.pack("Iii", 0, -1, -1)  # any interface, and no cookie
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(body), _BY_FAMILY, _REQUEST, 0, 0) + body)
            reply = kernel.recv(1024, socket.MSG_DONTWAIT)
    except OSError:
        return None
    # With no such connection, the kernel answers with an error, or with whoever listens on that port.
    if _HEADER.unpack_from(reply)[1] != _BY_FAMILY or reply[_HEADER.size + 4 :][:4] != body[8:12]:
        return None
    uid, inode = _OWNER.unpack_from(reply, _HEADER.size)
    return uid, inode


def _listed(family: int, local: tuple[str, int], remote: tuple[str, int]) -> tuple[int, int]:
    """From the table of all connections, which takes milliseconds to read."""
    wanted = [
        "".join(f"{word:08X}" for word in memoryview(socket.inet_pton(family, host)).cast("I"))
        + f":{port:04X}"
        for host, port in (local, remote)
    ]
    with open(f"/proc/self/net/tcp{'6' * (family == socket.AF_INET6)}") as table:
        rows = (row for row in map(str.split, table) if row[1:3] == wanted)
        return next(((int(row[7]), int(row[9])) for row in rows), (0, 0))
