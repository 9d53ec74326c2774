from typing import Annotated

import msgspec
import typer

from ._errors import one_line_errors

_KEYS = "Any of replicas, pp, dp, fsdp, tp, ep and per_host, like"


def plan(
    model: Annotated[
        list[str],
        typer.Argument(help="A config.json, safetensors files or their index, a folder or a hub name."),
    ],
    trainer: Annotated[str, typer.Option(help=f"{_KEYS} replicas=2,fsdp=8,per_host=8.")] = "",
    generator: Annotated[str, typer.Option(help=f"{_KEYS} replicas=4,tp=2,per_host=8.")] = "",
    link: Annotated[str, typer.Option(help="The rate of each host's link.")] = "100Gbit",
    trainer_link: Annotated[str | None, typer.Option(help="That of a trainer host, if it differs.")] = None,
    copy_rate: Annotated[str, typer.Option(help="How fast one rank copies its own memory.")] = "10GB/s",
    dtype: Annotated[str | None, typer.Option(help="What floating-point tensors travel as.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, with every rank.")] = False,
) -> None:
    """Plan a sync without weights: bytes per rank, the busiest link, memory and time."""
    from ..plan import text
    from ..plan.forecast import Rates, forecast
    from ..plan.model import load
    from ..plan.parallel import Parallel

    with one_line_errors():
        rates = Rates(text.rate(trainer_link or link), text.rate(link), text.rate(copy_rate))
        sides = Parallel.parse(trainer), Parallel.parse(generator)
        made = forecast(load(model, dtype), *sides, rates)
    typer.echo(msgspec.json.format(msgspec.json.encode(made)) if as_json else text.describe(made))
