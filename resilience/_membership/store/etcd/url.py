"""`etcd://host:port[,host:port...]/job[?ca=FILE&cert=FILE&key=FILE]`."""

import re
import ssl
from dataclasses import dataclass
from urllib.parse import unquote

from transport._link import parse


@dataclass(frozen=True)
class Location:
    """What an etcd URL says."""

    nodes: tuple[str, ...]
    prefix: str  # ends in a slash, which no job name has, so one job's keys never include another's
    tls: ssl.SSLContext | None


def locate(url: str) -> Location:
    """The files are read on each call, so a new connection takes up a renewed certificate."""
    rest, _, query = url.removeprefix("etcd://").partition("?")
    hosts, _, job = rest.partition("/")
    if "@" in hosts:
        raise ValueError("an etcd URL takes no user name or password: use ?ca=FILE&cert=FILE&key=FILE")
    try:
        nodes = tuple(dict.fromkeys(node.strip() for node in hosts.split(",")))
        for node in nodes:
            parse(node)
        if not re.fullmatch(r"[\w.:\[\]%,-]+", ",".join(nodes), re.ASCII):
            raise ValueError(f"{hosts!r} has a character that no host name has")
        if not re.fullmatch(r"[\w.-]{1,200}", job, re.ASCII):
            raise ValueError("it must end in a job name of letters, digits, '.', '_' and '-'")
        return Location(nodes, f"/rl-bridge/{job}/", _tls(query) if query else None)
    except ValueError as error:
        raise ValueError(f"cannot use {url!r} as etcd://host:port[,host:port...]/job: {error}") from None


def _tls(query: str) -> ssl.SSLContext:
    files = {name: unquote(path) for name, _, path in (pair.partition("=") for pair in query.split("&"))}
    if not (files.keys() <= {"ca", "cert", "key"} and "ca" in files and all(files.values())):
        raise ValueError("the options are ca=FILE (or ca=system), and with it cert=FILE and key=FILE")
    if "key" in files and "cert" not in files:
        raise ValueError("key= needs cert=")
    reading = f"ca={files['ca']}"
    try:
        context = ssl.create_default_context(cafile=None if files["ca"] == "system" else files["ca"])
        if "cert" in files:
            reading = " and ".join(f"{name}={files[name]}" for name in ("cert", "key") if name in files)
            context.load_cert_chain(files["cert"], files.get("key"), password="")  # never prompt
    except OSError as error:
        raise ValueError(f"cannot load {reading} as unencrypted PEM: {error}") from None
    return context
