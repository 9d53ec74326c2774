"""From the weights that `publish` is given to a version that readers can borrow."""

import torch

from resilience._layout import ShardLayout
from resilience._transfer import (
    Frozen,
    InPlace,
    Live,
    MemoryPlace,
    Recall,
    ShardBuffer,
    check_no_overlap,
    glance,
)
from transport._runtime import CPU, Copies, Ready

from .._weights import Weights
from .transforms import Pipeline, Prepared

_TRAINING = 8  # Adam in mixed precision comes to hold 16 bytes for each weight of 2


class Snapshotter:
    """Copies one rank's weights into snapshots, or with `snapshot=False` only fingerprints them."""

    def __init__(
        self, pipeline: Pipeline, device: torch.device | None, *, snapshot: bool, pure: bool
    ) -> None:
        """`pure` says that the pipeline calls no function of the caller's, so equal weights give equal results."""
        self._pipeline, self._device, self._snapshot, self._pure = pipeline, device, snapshot, pure
        self._recall: Recall | None = None
        self._checked: ShardLayout | None = None
        self._in_place = InPlace()
        self._places: dict[tuple[torch.device, int], MemoryPlace] = {}

    def prepare(self, weights: Weights) -> tuple[Prepared, Ready, MemoryPlace]:
        """Runs on the caller's thread."""
        seen = glance(weights) if self._pure else None
        if seen and self._recall and (same := self._recall.again(seen)):
            prepared = Prepared(same.layout, same, None)
        else:
            prepared = self._pipeline.prepare(weights)
            plain = not (prepared.computation or prepared.layout.notes.adapter)  # a scaling is in no tensor
            self._recall = Recall(seen, prepared.copied) if seen and plain else None
        layout, copied, computation = prepared
        if computation and not self._snapshot:
            raise ValueError(
                'LoRA is merged into a snapshot; leave out snapshot=False, or pass lora="adapter"'
            )
        sources = [*copied.one_for_each_device, *(computation.sources() if computation else ())]
        home = next((tensor.device for tensor in sources if not tensor.is_cpu), CPU)
        if (key := (home, layout.nbytes)) not in self._places:
            # The first version may come before the first step, and so before the optimiser's state.
            nbytes = layout.nbytes if self._snapshot else 0
            self._places[key] = MemoryPlace.beside(home, 2 * nbytes, self._device, peak=_TRAINING * nbytes)
        return prepared, Ready(sources), self._places[key]

    def take(
        self, prepared: Prepared, ready: Ready, place: MemoryPlace, reusable: list[ShardBuffer | None]
    ) -> Frozen | Live:
        """Runs on a worker. It takes the only reference to an old snapshot out of `reusable`."""
        layout, snapshot = prepared.layout, reusable.pop()
        if snapshot is None or snapshot.layout is not layout:
            snapshot = None  # free the old memory first
        if layout is not self._checked:
            check_no_overlap(layout)
            self._checked = layout
        if not self._snapshot:
            ready.wait()
            return self._in_place.hold(prepared.copied)
        if snapshot is None:
            if not place.pinned:  # the process may have grown since
                place = MemoryPlace.beside(place.device, layout.nbytes, self._device)
            snapshot = place.snapshot(layout)
        sources = list(prepared.copied.flat())
        copies = Copies.between(list(snapshot.flat())[: len(sources)], sources)  # what is computed comes last
        ready.wait()
        copies.run()
        return Frozen(snapshot)

    def close(self) -> None:
        """Let go of the caller's weights."""
        self._in_place = InPlace()
