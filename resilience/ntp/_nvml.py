"""A power hook that raises one GPU's power limit through NVML, and puts it back."""

import importlib
import threading
import warnings
from multiprocessing.util import Finalize
from typing import Any, Self

import torch

from transport._runtime.cuda import streams

from ._pace import Pace


class NvmlPower:
    """Holds the power limit of `device` at `pace.power` times its usual one, within the card's range.

    `device` is a CUDA device, by default the current one, or a "GPU-..." UUID. The limit that was found
    comes back at power 1, on `close()` and at exit. What NVML refuses is a RuntimeWarning, never an error.
    """

    def __init__(self, device: torch.device | str | int | None = None) -> None:
        try:
            self._nvml: Any = importlib.import_module("pynvml")
        except ImportError as error:
            raise ImportError(
                "NvmlPower needs nvidia-ml-py: pip install '.[power]' in rl-bridge's clone"
            ) from error
        self._uuid = _uuid(device)
        self._lock = threading.RLock()  # a signal handler may call close()
        self._handle: Any = None
        self._started = self._raised = False
        self._cap = 1.0
        # Unlike atexit, this runs in a multiprocessing worker too, and never in a fork of the owner.
        self._at_exit = Finalize(None, self.close, exitpriority=0)
        try:
            self._open()
        except self._nvml.NVMLError as error:
            self.close()
            self._warn("control", error, "it will not be boosted")

    @property
    def cap(self) -> float:
        """The most `power` that the card allows this process: 1 if it has no headroom, or has refused."""
        return self._cap

    def __call__(self, pace: Pace) -> None:
        with self._lock:
            if self._handle is None:
                return
            milliwatts = min(round(self._usual * pace.power), self._highest)
            if milliwatts <= self._found:
                self._restore()
            elif not self._boost(milliwatts):
                return
            if round(self._usual * pace.power) > self._highest:
                _warn(
                    f"{self._uuid} allows {self._highest / self._usual:.2f} times its power, not "
                    f"{pace.power:.2f}, so its replica will hold the others back; use this hook's "
                    "`cap` as power_cap"
                )

    def close(self) -> None:
        """Restore the limit and let go of NVML. Later calls do nothing."""
        with self._lock:
            self._at_exit.cancel()
            try:
                self._restore()
            finally:
                self._handle, self._cap = None, 1.0
                if self._started:
                    self._started = False
                    try:
                        self._nvml.nvmlShutdown()
                    except self._nvml.NVMLError as error:
                        _warn(f"NVML did not shut down: {error}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> None:
        nvml = self._nvml
        nvml.nvmlInit()
        self._started = True
        # NVML ignores CUDA_VISIBLE_DEVICES and has its own order, so an index could be another job's card.
        handle = nvml.nvmlDeviceGetHandleByUUID(self._uuid)
        self._found: int = nvml.nvmlDeviceGetPowerManagementLimit(handle)
        # A killed process leaves its boost behind, and ours must not multiply that one.
        self._usual: int = min(self._found, nvml.nvmlDeviceGetPowerManagementDefaultLimit(handle))
        self._highest: int = nvml.nvmlDeviceGetPowerManagementLimitConstraints(handle)[1]
        # Setting the present limit changes nothing, and is the only way to learn whether we may.
        nvml.nvmlDeviceSetPowerManagementLimit(handle, self._found)
        self._handle, self._cap = handle, max(1.0, self._highest / self._found)

    def _boost(self, milliwatts: int) -> bool:
        self._raised = True  # first, so that an interrupt cannot leave a boost unrecorded
        try:
            self._nvml.nvmlDeviceSetPowerManagementLimit(self._handle, milliwatts)
        except self._nvml.NVMLError as error:
            self._cap = 1.0
            self._warn("raise", error, "training goes on without the boost")
            return False
        return True

    def _restore(self) -> None:
        if not self._raised or self._handle is None:
            return
        try:
            self._nvml.nvmlDeviceSetPowerManagementLimit(self._handle, self._found)
            self._raised = False
        except self._nvml.NVMLError as error:
            self._warn("restore", error, f"run `nvidia-smi -i {self._uuid} -pl {self._found / 1000:g}`")

    def _warn(self, verb: str, error: Exception, then: str) -> None:
        hint = " (it takes root)" if isinstance(error, self._nvml.NVMLError_NoPermission) else ""
        _warn(f"cannot {verb} the power limit of {self._uuid}: {error}{hint}; {then}")


def _warn(message: str) -> None:
    # Not the log, which is silent until the application sets it up.
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _uuid(device: torch.device | str | int | None) -> str:
    if isinstance(device, str) and device.startswith("GPU-"):
        return device
    device = "cuda" if device is None else device
    uuids = streams.uuids() if torch.cuda.is_available() else []
    try:
        chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError:
        chosen = None
    if chosen is None or chosen.type != "cuda" or (chosen.index or 0) >= len(uuids):
        raise ValueError(
            f"NvmlPower takes one of this process's {len(uuids)} CUDA devices or a 'GPU-...' UUID, "
            f"not {device!r}"
        )
    return f"GPU-{uuids[torch.cuda.current_device() if chosen.index is None else chosen.index]}"
