"""The services that a job's processes offer each other. Their numbers are part of the wire protocol."""

import enum


class JobService(enum.IntEnum):
    """What a connection within a job is for."""

    COORDINATOR = 2
    SOURCE = 3
    TEAM = 4
    PROBE = 5
    EXCHANGE = 6
    QUESTION = 7
    PARTS = 8
    INBOX = 9
