"""Mutual TLS from the environment. Peers are dialled by IP address, so the job's CA is trusted, not a name."""

import contextlib
import functools
import hashlib
import logging
import os
import socket
import ssl
from typing import Any, NamedTuple

from .._runtime import AuthError, PeerLost, ProtocolError
from . import wire

log = logging.getLogger("transport")
_CERT, _KEY, _CA = _VARIABLES = "RL_BRIDGE_TLS_CERT", "RL_BRIDGE_TLS_KEY", "RL_BRIDGE_TLS_CA"
_Contexts = tuple[ssl.SSLContext, ssl.SSLContext]  # for dialling, and for listening
_MOST = 256 << 10  # in one write, which ends only when all of it has left


class Socket(ssl.SSLSocket):
    """Waits, fails and shuts down as a plain socket does."""

    _broken = False

    def read(self, len: int = 1024, buffer: Any = None) -> Any:
        try:
            return super().read(len, buffer)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError, TimeoutError) as error:
            raise _stalled(error) from None
        except ssl.SSLError as error:
            raise _failure(error, ProtocolError(f"its TLS stream was damaged ({_reason(error)})")) from None

    def send(self, data: Any, flags: int = 0) -> int:
        """After `BlockingIOError`, the next call must start with the same bytes."""
        if not self._broken:  # another try would make OpenSSL drop what is still to be read
            try:
                with memoryview(data) as view, view.cast("B")[:_MOST] as part:
                    return super().send(part, flags)
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError, TimeoutError) as error:
                raise _stalled(error) from None
            except OSError:
                self._broken = True
        raise BrokenPipeError("its connection closed")

    def shutdown(self, how: int) -> None:
        # The inherited one turns TLS off first, and another thread's next write would leave in the clear.
        socket.socket.shutdown(self, how)


def _stalled(error: OSError) -> OSError:
    gave_up = isinstance(error, TimeoutError) and error.errno  # the kernel's verdict, not `settimeout`'s
    return error if gave_up else BlockingIOError("the socket is not ready")


def _failure(error: ssl.SSLError, otherwise: Exception) -> Exception:
    """What a TLS error means, if it is about a certificate or only says that the peer has gone."""
    if isinstance(error, ssl.SSLEOFError | ssl.SSLZeroReturnError | ssl.SSLSyscallError):
        return PeerLost("its connection closed")
    reason = _reason(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return AuthError(f"its TLS certificate is not valid under this process's {_CA}: {reason}")
    if "alert" in reason and any(word in reason for word in ("certificate", "unknown ca", "decrypt error")):
        return AuthError(f"it refused this process's {_CERT} ({reason}); see its {_CA} and both clocks")
    return otherwise


def handshake_failure(error: ssl.SSLError) -> Exception:
    if (reason := _reason(error)) == "tlsv1 alert protocol version":
        return wire.tls_on_one_side(here=True)
    if reason == "wrong version number":
        return wire.stranger()
    return _failure(error, AuthError(f"the TLS 1.3 handshake failed: {reason}"))


def _reason(error: ssl.SSLError) -> str:
    reason = getattr(error, "verify_message", None) or getattr(error, "reason", None)
    return reason.lower().replace("_", " ") if reason else str(error)


class Files(NamedTuple):
    """A process's TLS certificate, key and CA."""

    cert: str
    key: str
    ca: str

    def wrap(self, sock: socket.socket, *, listening: bool) -> ssl.SSLSocket:
        """Takes the socket over. The handshake is still to be made."""
        context = self.contexts()[listening]
        return context.wrap_socket(sock, server_side=listening, do_handshake_on_connect=False)

    def contexts(self) -> _Contexts:
        """For the files as they are now. In the middle of their renewal, for the last set that was valid."""
        try:
            _valid[self] = _contexts(self, tuple(map(_digest, _VARIABLES, self)))
            _complaints.pop(self, None)
        except AuthError as error:
            if self not in _valid:
                raise
            if _complaints.get(self) != str(error):
                log.warning("%s; going on with the certificate from before", error)
            _complaints[self] = str(error)
        return _valid[self]


_valid: dict[Files, _Contexts] = {}
_complaints: dict[Files, str] = {}


def configured() -> Files | None:
    """None if TLS is off. Settings that cannot work are an `AuthError`."""
    paths = {variable: os.environ.get(variable, "") for variable in _VARIABLES}
    missing = [variable for variable, path in paths.items() if not path]
    if len(missing) == len(paths):
        return None
    if missing:
        raise AuthError(f"TLS is only partly set up: set {' and '.join(missing)} too")
    files = Files(*paths.values())
    files.contexts()
    return files


def _digest(variable: str, path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise AuthError(f"cannot read {variable}={path}: {error.strerror}") from None


@functools.lru_cache(maxsize=4)
def _contexts(files: Files, version: object) -> _Contexts:
    dialing, listening = _load(files, ssl.PROTOCOL_TLS_CLIENT), _load(files, ssl.PROTOCOL_TLS_SERVER)
    listening.num_tickets = 0  # nothing is resumed, and one left unread would turn a close into a reset
    try:
        _rehearse(dialing, listening)
    except ssl.SSLError as error:
        raise AuthError(
            f"{_CERT}={files.cert} is not valid under {_CA}={files.ca}, as a server's and as a client's: "
            f"{_reason(error)}"
        ) from None
    return dialing, listening


def _load(files: Files, protocol: int) -> ssl.SSLContext:
    def no_password() -> bytes:  # or OpenSSL would ask the terminal
        raise AuthError(f"{_KEY}={files.key} is encrypted; give a key without a passphrase")

    context = ssl.SSLContext(protocol)
    context.sslsocket_class = Socket
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # the job's CA need not be a root
    try:
        context.load_verify_locations(files.ca)
    except OSError:
        raise AuthError(f"{_CA}={files.ca} holds no PEM certificate") from None
    try:
        context.load_cert_chain(files.cert, files.key, no_password)
    except OSError as error:
        raise AuthError(
            f"{_CERT}={files.cert} and {_KEY}={files.key} are not a PEM certificate and its key: {error}"
        ) from None
    return context


def _rehearse(dialing: ssl.SSLContext, listening: ssl.SSLContext) -> None:
    """A handshake with itself, so that a bad certificate fails in the process that has it."""
    forth, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = dialing.wrap_bio(back, forth), listening.wrap_bio(forth, back, server_side=True)
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
