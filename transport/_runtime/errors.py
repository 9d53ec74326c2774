"""The transport's errors."""


class TransportError(Exception):
    """The base of every transport error."""


class PeerLost(TransportError):
    """The peer died, went silent for longer than the lease, left early or cannot be reached."""

    def __init__(self, *args: object, silent: bool = False) -> None:
        super().__init__(*args)
        self.silent = silent
        """It gave no sign in time, so it may be frozen or cut off rather than dead."""


class ProtocolError(TransportError):
    """The peer speaks another protocol or version, broke a limit, or its data was damaged."""


class AuthError(TransportError):
    """The job token is missing or differs from the peer's."""


class BackendUnavailable(TransportError):
    """None of the requested backends works between these two processes."""


class OutOfDescriptors(BackendUnavailable):
    """This process or its peer has as many files open as it may, so no backend can connect them."""


class Closed(TransportError):
    """This end was closed by its owner."""


class EndOfStream(TransportError):
    """The sender closed cleanly, and every message has been received."""


class NobodyListens(PeerLost):
    """The host answered that the port is closed: unlike silence, this proves the listener is gone."""
