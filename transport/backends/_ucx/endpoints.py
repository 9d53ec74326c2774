"""Connections and transfers, through UCX's C API on a worker that ucxx has made.

A request of ucxx's own that is cut off keeps its worker alive for good, though destroying the worker is the only
sure way to end one. The layouts are those of <ucp/api/ucp.h>, whose field masks keep them valid.
"""

import ctypes
import functools
import socket
import struct
from ctypes import byref, c_int, c_int8, c_size_t, c_ssize_t, c_uint, c_uint64, c_void_p

import torch

from ..._runtime import PeerLost

Range = memoryview | torch.Tensor  # contiguous bytes, on the host or on a GPU
_IN_PROGRESS = 1
_PEER_ERRORS = 1  # only in this mode, and only through a listener, does UCX notice a dead peer
_OnError = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int8)
_ignore_error = _OnError(lambda *_: None)  # failures show in the requests
_PLAIN = (c_uint64 * 16)()  # a ucp_request_param_t with no field set


class Address(ctypes.Structure):
    """A socket address, as UCX takes it."""

    _fields_ = (("addr", ctypes.c_char_p), ("addrlen", c_uint))

    @classmethod
    def of(cls, host: str, port: int) -> "Address":
        family, *_, address = socket.getaddrinfo(host, port, flags=socket.AI_NUMERICHOST)[0]
        scope = address[3:]  # IPv6 only
        ip = socket.inet_pton(family, host.partition("%")[0])
        packed = struct.pack("=HH4x16sI" if scope else "=HH4s8x", family, socket.htons(port), ip, *scope)
        return cls(packed, len(packed))


class _EndpointAttributes(ctypes.Structure):
    REMOTE = 1 << 2
    _fields_ = (
        ("field_mask", c_uint64),
        ("name", ctypes.c_char * 32),
        ("local", ctypes.c_ubyte * 128),
        ("remote", ctypes.c_ubyte * 128),
    )


class EndpointParams(ctypes.Structure):
    """UCX's `ucp_ep_params_t`."""

    CONNECT = 1 << 1 | 1 << 2 | 1 << 4 | 1 << 5  # err_mode, err_handler, sockaddr, flags
    ACCEPT = 1 << 1 | 1 << 2 | 1 << 6  # err_mode, err_handler, conn_request
    CLIENT_SERVER = 1
    _fields_ = (
        ("field_mask", c_uint64),
        ("address", c_void_p),
        ("err_mode", c_int),
        ("err_handler", _OnError),
        ("err_handler_arg", c_void_p),
        ("user_data", c_void_p),
        ("flags", c_uint),
        ("sockaddr", Address),
        ("conn_request", c_void_p),
    )


@functools.cache
def ucp() -> ctypes.CDLL:
    ucp = ctypes.CDLL("libucp.so.0")  # the one that ucxx has loaded
    for name, (result, *arguments) in {
        "ucp_context_query": (c_int8, c_void_p, c_void_p),
        "ucp_listener_create": (c_int8, c_void_p, c_void_p, c_void_p),
        "ucp_listener_query": (c_int8, c_void_p, c_void_p),
        "ucp_ep_query": (c_int8, c_void_p, c_void_p),
        "ucp_listener_reject": (c_int8, c_void_p, c_void_p),
        "ucp_listener_destroy": (None, c_void_p),
        "ucp_ep_create": (c_int8, c_void_p, c_void_p, c_void_p),
        "ucp_ep_close_nb": (c_ssize_t, c_void_p, c_uint),
        "ucp_stream_send_nbx": (c_ssize_t, c_void_p, c_void_p, c_size_t, c_void_p),
        "ucp_stream_recv_data_nb": (c_ssize_t, c_void_p, c_void_p),
        "ucp_stream_data_release": (None, c_void_p, c_void_p),
        "ucp_tag_send_nbx": (c_ssize_t, c_void_p, c_void_p, c_size_t, c_uint64, c_void_p),
        "ucp_tag_recv_nbx": (c_ssize_t, c_void_p, c_void_p, c_size_t, c_uint64, c_uint64, c_void_p),
        "ucp_request_check_status": (c_int8, c_void_p),
        "ucp_request_free": (None, c_void_p),
        "ucs_status_string": (ctypes.c_char_p, c_int),
    }.items():
        function = getattr(ucp, name)
        function.restype, function.argtypes = result, arguments
    return ucp


def status_text(status: int) -> str:
    return str(ucp().ucs_status_string(status).decode())


def _address(memory: Range) -> int:
    if isinstance(memory, torch.Tensor):
        return memory.data_ptr()
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


class UcxRequest:
    """An operation, which keeps its memory alive. `outcome` is a status, or a handle if it is positive."""

    def __init__(self, outcome: int, memory: object = None) -> None:
        self._outcome, self._memory = outcome, memory

    def ended(self) -> bool:
        if self._outcome > 0 and (status := ucp().ucp_request_check_status(self._outcome)) != _IN_PROGRESS:
            self.release()
            self._outcome = status
        return self._outcome <= 0

    def check(self) -> None:
        if self._outcome < 0:
            raise PeerLost(f"UCX reports: {status_text(self._outcome)}")

    def release(self) -> None:
        """Give the handle back. That does not stop the operation."""
        if self._outcome > 0:
            ucp().ucp_request_free(self._outcome)
            self._outcome = 0


def receive(worker: int, memory: Range, tag: int, mask: int = (1 << 64) - 1) -> UcxRequest:
    return UcxRequest(
        ucp().ucp_tag_recv_nbx(worker, _address(memory), len(memory), tag, mask, _PLAIN), memory
    )


class Endpoint:
    """One UCX connection."""

    def __init__(self, worker: int, params: EndpointParams) -> None:
        params.err_mode, params.err_handler = _PEER_ERRORS, _ignore_error
        self._handle = c_void_p()
        if status := ucp().ucp_ep_create(worker, byref(params), byref(self._handle)):
            raise PeerLost(f"UCX reports: {status_text(status)}")

    @classmethod
    def connect(cls, worker: int, host: str, port: int) -> "Endpoint":
        params = EndpointParams(EndpointParams.CONNECT, flags=EndpointParams.CLIENT_SERVER)
        params.sockaddr = Address.of(host, port)
        return cls(worker, params)

    def remote_port(self) -> int:
        attributes = _EndpointAttributes(_EndpointAttributes.REMOTE)
        if status := ucp().ucp_ep_query(self._handle, byref(attributes)):
            raise PeerLost(f"UCX has lost the connection: {status_text(status)}")
        return int.from_bytes(bytes(attributes.remote[2:4]))

    def say(self, words: bytes) -> UcxRequest:
        """Send on the endpoint's stream which, unlike a tagged message, tells the peer who is speaking."""
        return UcxRequest(ucp().ucp_stream_send_nbx(self._handle, words, len(words), _PLAIN), words)

    def heard(self) -> bytes | None:
        """What has arrived on the stream: empty if the endpoint has failed, and None if nothing has yet."""
        length = c_size_t()
        data = ucp().ucp_stream_recv_data_nb(self._handle, byref(length))
        if data <= 0:
            return b"" if data else None
        words = ctypes.string_at(data, length.value)
        ucp().ucp_stream_data_release(self._handle, data)
        return words

    def send(self, memory: Range, tag: int) -> UcxRequest:
        return UcxRequest(
            ucp().ucp_tag_send_nbx(self._handle, _address(memory), len(memory), tag, _PLAIN), memory
        )

    def close(self) -> None:
        """Start to fail its transfers, without waiting for the peer."""
        UcxRequest(ucp().ucp_ep_close_nb(self._handle, 0)).release()  # UCP_EP_CLOSE_MODE_FORCE
