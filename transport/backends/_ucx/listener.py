"""A UCX listener, through the C API.

ucxx's own binds every interface, and stays open for as long as an endpoint that it accepted.
"""

import contextlib
import ctypes
import hmac
from ctypes import byref, c_uint64, c_void_p
from typing import Any

from ..._runtime import BackendUnavailable, PeerLost
from . import ports
from .endpoints import Address, Endpoint, EndpointParams, status_text, ucp

_MAX_CANDIDATES = 16
_OnRequest = ctypes.CFUNCTYPE(None, c_void_p, c_void_p)


class _ListenerParams(ctypes.Structure):
    MASK = 1 << 0 | 1 << 2  # sockaddr, conn_handler
    _fields_ = (
        ("field_mask", c_uint64),
        ("sockaddr", Address),
        ("accept_handler", c_void_p * 2),
        ("conn_handler", _OnRequest),
        ("conn_handler_arg", c_void_p),
    )


class _ListenerAttributes(ctypes.Structure):
    MASK = 1 << 0  # sockaddr
    _fields_ = (("field_mask", c_uint64), ("sockaddr", ctypes.c_ubyte * 128))


class UcxListener:
    """Binds one address, and admits the one peer whose first words are the secret."""

    def __init__(self, worker: Any, host: str, secret: bytes) -> None:
        self._worker, self._secret = worker.handle, secret
        self._progress, self._host = worker.progress, host
        self._peer_port: int | None = None
        self._candidates: list[Endpoint] = []
        self._requests: list[int] = []
        requests = self._requests
        self._on_request = _OnRequest(lambda request, _: requests.append(request))
        self._handle = c_void_p()
        params = _ListenerParams(_ListenerParams.MASK, Address.of(host, 0), conn_handler=self._on_request)
        if status := ucp().ucp_listener_create(self._worker, byref(params), byref(self._handle)):
            raise BackendUnavailable(
                f"UCX cannot listen on {host} ({status_text(status)}); see UCX_TLS and UCX_NET_DEVICES"
            )
        attributes = _ListenerAttributes(_ListenerAttributes.MASK)
        ucp().ucp_listener_query(self._handle, byref(attributes))
        self.port = int.from_bytes(bytes(attributes.sockaddr[2:4]))

    def admitted(self) -> Endpoint | None:
        """The peer, once it has shown the secret. Call it after each progress of the worker."""
        while self._requests:
            params = EndpointParams(EndpointParams.ACCEPT, conn_request=self._requests.pop(0))
            with contextlib.suppress(PeerLost):  # if that was the peer, it is told, and gives up
                self._candidates.append(Endpoint(self._worker, params))
        for candidate in list(self._candidates):
            words = candidate.heard()
            if words is None and len(self._candidates) <= _MAX_CANDIDATES:
                continue
            admitted = bool(words and hmac.compare_digest(words, self._secret))
            if admitted:
                self._peer_port = candidate.remote_port()
            self._candidates.remove(candidate)
            if admitted:
                return candidate
            candidate.close()
        return None

    def close(self) -> None:
        while self._candidates:
            self._candidates.pop().close()
        ports.quiet(self._host, self.port, self._peer_port, self._reject)
        ucp().ucp_listener_destroy(self._handle)

    def _reject(self) -> None:
        self._progress()
        while self._requests:
            ucp().ucp_listener_reject(self._handle, self._requests.pop())
