"""Which boxes of each checkpoint tensor a rank holds."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from resilience import LayoutError, split
from resilience._layout import check_rank, whole

from ._catalogue import Catalogue, catalogue
from ._parts import Part, part_of, views
from ._plans import Cut, Plan

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(eq=False, repr=False)
class Layout(Mapping[str, Part]):
    """One rank's parts, by checkpoint name. Made by `layout`.

    `units` gives the rank's range of "layers", "experts", "heads", "kv_heads", "mlp", "expert_mlp" and "vocab".
    `tied` maps the second name of a tied tensor to its first, where the rank has both.
    `whole` has the names that no plan splits, and which tensor parallelism therefore copies.
    """

    _parts: Mapping[str, Part]
    units: Mapping[str, range]
    tied: Mapping[str, str]
    whole: frozenset[str]

    def __getitem__(self, name: str) -> Part:
        return self._parts[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def shards(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        """Views of this rank's own tensors: for each name a `Shard`, or a list if its part has several boxes."""
        found = {name: views(name, tensor, part_of(self, name)) for name, tensor in tensors.items()}
        return {name: shards[0] if len(shards) == 1 else shards for name, shards in found.items()}

    def allocate(
        self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu"
    ) -> dict[str, Any]:
        """`shards` of new, uninitialised tensors, for a `Subscriber` to fill. Tied names share one tensor."""
        tensors = {
            name: torch.empty(part.shape, dtype=dtype, device=device)
            for name, part in self.items()
            if name not in self.tied
        }
        return self.shards({name: tensors[self.tied.get(name, name)] for name in self})


class _Seat(NamedTuple):
    """A place among the ranks that share something."""

    rank: int
    size: int

    def share(self, count: int) -> range:
        return split(count, self.size)[self.rank]

    def divide(self, groups: int) -> tuple["_Seat", "_Seat"]:
        """Cut the ranks into runs. Returns this one's run among the runs, and its place in that run."""
        index, run = next(pair for pair in enumerate(split(self.size, groups)) if self.rank in pair[1])
        return _Seat(index, groups), _Seat(self.rank - run.start, len(run))


def layout(
    config: "PreTrainedConfig",
    rank: int = 0,
    world_size: int = 1,
    *,
    tp: int | None = None,
    pp: int = 1,
    ep: int = 1,
    plan: Plan | None = None,
) -> Layout:
    """One rank's layout, whether or not the degrees divide anything. docs/models.md has the rules."""
    check_rank(rank, world_size)
    model = catalogue(config, plan)
    _check_degrees(model, world_size, tp, pp, ep)
    stage, in_stage = _Seat(rank, world_size).divide(pp)
    expert_group, in_expert_group = in_stage.divide(ep)
    dense = in_stage if tp is None else _Seat(in_stage.rank % tp, tp)
    units = {"layers": stage.share(model.layers), "experts": expert_group.share(model.experts)}

    @functools.cache
    def part(shape: tuple[int, ...], cut: Cut | None, of_expert: bool, stacked: bool) -> Part:
        box, seat = whole(shape), in_expert_group if of_expert else dense
        if stacked:
            box = box.along(0, (own := expert_group.share(shape[0])).start, own.stop)
        for section in cut.sections if cut else ():
            if section.axis != "features":
                units.setdefault(f"expert_{section.axis}" if of_expert else section.axis, section.held(*seat))
        return Part(shape, cut.boxes(box, *seat) if cut else (box,))

    parts: dict[str, Part] = {}
    tied: dict[str, str] = {}
    first: dict[tuple[str, Part], str] = {}
    for name, (shape, cut, layer, expert, stacked, tied_to) in model.items.items():
        if (layer is None or layer in units["layers"]) and (expert is None or expert in units["experts"]):
            parts[name] = part(shape, cut, stacked or expert is not None, stacked)
            if (original := first.setdefault((tied_to or name, parts[name]), name)) != name:
                tied[name] = original
    return Layout(parts, units, tied, frozenset(name for name in parts if model.items[name].cut is None))


def _check_degrees(model: Catalogue, world_size: int, tp: int | None, pp: int, ep: int) -> None:
    for name, degree in ("tp", 1 if tp is None else tp), ("pp", pp), ("ep", ep):
        if not isinstance(degree, int) or degree < 1:
            raise LayoutError(f"{name} must be a whole number of at least 1, not {degree!r}")
    if pp > min(world_size, max(model.layers, 1)):
        raise LayoutError(
            f"pp={pp} needs a rank and a layer for each stage, but there are {world_size} ranks and "
            f"{model.layers} layers: lower it"
        )
    if ep > 1 and not model.experts:
        raise LayoutError(f"ep={ep} was given for a model without experts: leave it out")
    if ep > world_size // pp:
        raise LayoutError(f"ep={ep} is more than the {world_size // pp} ranks of a stage: lower it")
    if tp is not None and any(len(stage) % tp for stage in split(world_size, pp)):
        raise LayoutError(
            f"tp={tp} does not divide each of the {pp} stages of {world_size} ranks into whole copies: "
            "leave it out to split over all the ranks of a stage"
        )
