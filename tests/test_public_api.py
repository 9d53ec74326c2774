"""What has been released stays. `python -m tests.test_public_api` adds new names to the list."""

import importlib
import inspect
from importlib import metadata
from pathlib import Path

import typer
from typer.testing import CliRunner

from rl_bridge._tools.cli import app

RELEASED = Path(__file__).with_name("public_api.txt")
MODULES = (
    "transport transport.backends transport.blocking resilience resilience.ntp rl_bridge "
    "rl_bridge.blocking rl_bridge.megatron rl_bridge.models rl_bridge.sglang rl_bridge.trl rl_bridge.vllm"
)
MADE_BY_THE_LIBRARY = "Changes Chunk Layout Listener Place Receiver Sender Setup Staged Step Update"


def _ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] in MODULES.split()


def _parameters(function):
    """A positional one has its place, and an optional one an = after it."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    return [
        f"{'' if p.kind is p.KEYWORD_ONLY else f'{place}:'}{p.name}{'' if p.default is p.empty else '='}"
        for place, p in enumerate(parameters)
    ]


def _names():
    for module in map(importlib.import_module, MODULES.split()):
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            thing = None if name == "TrainerInfo" else getattr(module, name)  # it needs vLLM
            yield path, _parameters(thing) if inspect.isfunction(thing) else []
            for base in filter(_ours, thing.__mro__) if inspect.isclass(thing) else ():
                yield path, [f".{key}" for key in inspect.get_annotations(base) if key[0] != "_"]
                for key, value in vars(base).items():
                    if inspect.isfunction(value) and (key[0] != "_" or key == "__init__"):
                        if key != "__init__" or name not in MADE_BY_THE_LIBRARY.split():
                            yield f"{path}.{key}", _parameters(value)
                    elif isinstance(value, property) and key[0] != "_":
                        yield path, [f".{key}"]


def _commands(path, command):
    yield path, [option for parameter in command.params for option in parameter.opts]
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(f"{path}/{name}", inner)


def present():
    found = {}
    for path, parts in [*_names(), *_commands("rl-bridge", typer.main.get_command(app))]:
        found.setdefault(path, {}).update(dict.fromkeys(parts))
    return found


def test_the_command_gives_the_installed_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"rl-bridge {metadata.version('rl-bridge')}\n"


def test_no_released_name_argument_or_flag_is_gone():
    now = present()
    for path, *parts in map(str.split, RELEASED.read_text().splitlines()):
        assert path in now
        assert [part for part in parts if not {part, f"{part}="} & now[path].keys()] == [], path


if __name__ == "__main__":
    if RELEASED.exists():
        test_no_released_name_argument_or_flag_is_gone()
    RELEASED.write_text("".join(" ".join([path, *parts]) + "\n" for path, parts in sorted(present().items())))
