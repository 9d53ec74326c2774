"""The backend inside each vLLM worker.

Failures are kept for `status`, not raised: when one worker raises, vLLM's executor leaves the answers of
the others unread, and takes them for the answers to its next call.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec
import torch

from resilience import Dropped, RunFinished
from resilience._membership import Stamp

from ..blocking import Staged, Subscriber
from ._api import WeightTransferEngine, WorkerBase, finish_reload, log, start_reload
from ._destinations import Destinations
from ._messages import STATUS_METHOD, Setup, Status, Wanted


class BridgeWorkerEngine(WeightTransferEngine):  # type: ignore[misc]
    init_info_cls, update_info_cls = Setup, Wanted
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._setup: Setup | None = None
        self._destinations: Destinations | None = None
        self._subscriber: Subscriber | None = None
        self._staged: Staged | None = None
        self._applied: Stamp | None = None
        self._error: str | None = None
        self._updating = self._reloading = False
        # None of the backend's own calls has a result. This is what --worker-extension-cls would do.
        setattr(WorkerBase, STATUS_METHOD, _status)

    def parse_init_info(self, init_dict: dict[str, Any]) -> Setup:
        return msgspec.convert(init_dict, Setup)

    def parse_update_info(self, update_dict: dict[str, Any]) -> Wanted:
        return msgspec.convert(update_dict, Wanted)

    def init_transfer_engine(self, init_info: Setup) -> None:
        """Joining waits for the first update, since vLLM makes a load plan only during one."""
        self.shutdown()
        self._setup = init_info

    def status(self, stamp: Stamp) -> Status:
        """Keep fetching towards `stamp` in the background. It does not wait, so decoding goes on."""
        if self._subscriber and not self._updating:
            with self._keeping_errors(), contextlib.suppress(RunFinished):  # news of an earlier run
                if self._staged and _stamp(self._staged) < stamp:
                    self._staged.discard()
                    self._staged = None
                self._staged = self._staged or self._subscriber.poll()
        return Status(
            setup=self._setup.digest if self._setup else None,
            joined=self._subscriber is not None,
            updating=self._updating,
            staged=self._staged is not None and _stamp(self._staged) >= stamp,
            applied=self._applied,
            error=self._error,
            bytes_fetched=self._subscriber.statistics().bytes_fetched if self._subscriber else 0,
        )

    def start_weight_update(self) -> None:
        self._updating, self._error = True, None

    def receive_weights(self, update_info: Wanted) -> None:
        with self._keeping_errors(), torch.no_grad():
            subscriber = self._subscriber or self._join()
            if self._applied and self._applied >= update_info.stamp:
                return
            staged, self._staged = self._staged, None
            while staged is None or _stamp(staged) < update_info.stamp:
                staged = subscriber.fetch(timeout=update_info.timeout)
            self._start_reload()
            staged.apply()
            self._applied = _stamp(staged)

    def finish_weight_update(self) -> None:
        self._updating = False
        if self._error:  # vLLM must not take the weights for whole
            raise RuntimeError(f"the update has failed: {self._error}")

    def shutdown(self) -> None:
        subscriber = self._subscriber
        self._setup = self._destinations = self._subscriber = self._staged = self._applied = self._error = (
            None
        )
        if subscriber:
            subscriber.__exit__(None, None, None)

    def _join(self) -> Subscriber:
        if (setup := self._setup) is None:
            raise RuntimeError("init_weight_transfer_engine must come before an update")
        self._start_reload()
        self._destinations = Destinations(self.model, setup.tensors)
        parallel = self.parallel_config
        # vLLM has given the GPU's spare memory to its KV cache.
        options: dict[str, Any] = {"staging_device": "cpu"} | setup.options
        subscriber: Subscriber = Subscriber(
            setup.url,
            self._destinations.shards,
            group=f"{setup.group}#{index}" if (index := parallel.data_parallel_index) else setup.group,
            rank=parallel.rank,
            world_size=parallel.world_size,
            on_apply=self._finish_reload,
            serve=False,  # vLLM repacks the weights after loading, and unmaps them when it sleeps
            **options,
        )
        self._subscriber = subscriber.__enter__()
        return subscriber

    def _start_reload(self) -> None:
        if not self._reloading:
            self._applied = None
            start_reload(self.model)
            self._reloading = True

    def _finish_reload(self, version: int) -> None:
        """Inside `apply`, so that the trainer hears of a version only once the model can run on it."""
        self._reloading = False
        if self._destinations:
            self._destinations.complete()
        finish_reload(self.model, self.model_config, self.device)

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        self._error = None
        try:
            yield
        except Exception as error:
            log.exception("The weight sync has failed")
            if isinstance(error, Dropped):
                self.shutdown()  # so that it is set up afresh
            self._error = f"{type(error).__name__}: {error}"


def _stamp(staged: Staged) -> Stamp:
    """Version numbers compare only within a run."""
    return staged._inner._offer.stamp or Stamp(0, 0)


def _status(worker: Any, run: str, version: str) -> Any:
    return msgspec.to_builtins(worker.weight_transfer_engine.status(Stamp(int(run), int(version))))
