"""Notices a `Staged` that is neither applied nor discarded, since the weights would then never change."""

import logging
import time
import weakref

log = logging.getLogger("rl_bridge")


class Unsettled:
    """Watches the `Staged` that the caller got last."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._staged: weakref.ref[object] | None = None
        self._since = 0.0
        self._reported: int | None = None

    def watch(self, staged: object | None) -> None:
        """With None, the caller was interrupted before it got one."""
        self._staged, self._since = None if staged is None else weakref.ref(staged), time.monotonic()

    def lost(self, version: int) -> bool:
        """While it is open: whether the caller no longer has it. Warns once for each version."""
        if self._staged is None:
            return True
        lost = self._staged() is None
        if (lost or time.monotonic() - self._since > self._patience) and self._reported != version:
            self._reported = version
            log.warning(
                "version %d was staged and never applied, so the weights have not changed: call apply() or "
                "discard() on the Staged that poll() or fetch() returns, or use sync()",
                version,
            )
        return lost
