"""One rank's process groups for one epoch."""

from collections.abc import Callable, Sequence

import torch
from torch._C._distributed_c10d import Store

from transport._runtime import fault_point

from .._collectives import Collectives


class ProcessGroups:
    """The model's process group, and one for each stage of the gradients, so that none waits for another."""

    def __init__(
        self,
        store: Callable[[str], Store],
        degrees: Sequence[int],
        replica: int,
        rank: int,
        device: torch.device,
        host: str,
        timeout: float,
    ) -> None:
        """`degrees` are those of the epoch's replicas, and `replica` is an index into them."""

        def form(name: str, rank: int, size: int) -> Collectives:
            return Collectives(store(f"{name}/"), rank, size, device, host=host, timeout=timeout)

        self.model, self.out, self.back = (
            form(f"{name}{replica}", rank, degrees[replica]) for name in ("model", "out", "back")
        )
        paired = (replica, len(degrees)) if rank < min(degrees) else (0, 1)
        self.across = form(f"across{rank}", *paired)
        self._all = self.model, self.out, self.back, self.across

    def connect(self) -> None:
        """Wait until all work, in one order. NCCL may connect only at the first collective."""
        for group in self._all:
            ones, counts = torch.ones(group.world_size, device=group.device), [1] * group.world_size
            if group in (self.out, self.back) and group.world_size > 1:  # these need links between all pairs
                group._start_all_to_all(torch.empty_like(ones), ones, counts, counts).wait().tolist()
            else:
                group.all_reduce(ones).tolist()
        self.check()

    def total(self, value: torch.Tensor) -> list[float]:
        """The sum over every rank of the job, with the same bits on all. None returns before all have called."""
        fault_point("vote.starting")
        value = self.model.all_reduce(value.to(self.model.device, torch.float64))
        value = self.across.all_reduce(value) if self.model.rank == 0 else value.zero_()
        fault_point("vote.last_sum")
        result: list[float] = self.model.all_reduce(value).tolist()
        self.check()
        fault_point("vote.counted", result)
        return result

    def check(self) -> None:
        for group in self._all:
            group.check()

    def abort(self, reason: str) -> None:
        for group in self._all:
            group.abort(reason)

    def close(self) -> None:
        self.abort("this rank has left")
        for group in self._all:
            group.close()
