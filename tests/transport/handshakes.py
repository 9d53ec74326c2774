"""Driving handshakes without a socket."""

from transport import AuthError, ProtocolError


def feed(handshake, data):
    """What a handshake that hears `data` says, and how it ends: None while it wants more."""
    said, reply = b"", None
    try:
        while True:
            step, reply = handshake.send(reply), None
            if isinstance(step, bytes):
                said += step
            elif len(data) < step:
                return said, None
            else:
                reply, data = data[:step], data[step:]
    except StopIteration as done:
        return said, done.value or "admitted"
    except (AuthError, ProtocolError) as error:
        return said, error


def converse(*handshakes):
    """Runs two handshakes against each other. Returns how each ended and what each said."""
    wants, heard, ends, said = [0, 0], [b"", b""], [None, None], [b"", b""]
    for turn in range(100):
        me = turn % 2
        if ends[me] or len(heard[me]) < wants[me]:
            continue
        reply, heard[me] = heard[me][: wants[me]] or None, heard[me][wants[me] :]
        try:
            step = handshakes[me].send(reply)
        except StopIteration as done:
            ends[me] = done.value or "admitted"
        except (AuthError, ProtocolError) as error:
            ends[me] = error
        else:
            wants[me] = step if isinstance(step, int) else 0
            if isinstance(step, bytes):
                heard[1 - me] += step
                said[me] += step
    return ends, said
