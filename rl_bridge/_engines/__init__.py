"""What the plug-ins for inference engines share.

On the trainer, `Fleet` takes each `EngineServer` through a push. In each of the engine's workers, a `Worker`
answers its commands: it traces the engine's loader to learn which boxes to fetch, and writes them while the server
is paused.
"""

from .engine import Engine, Model
from .fleet import Fleet, PushFailed
from .messages import LOOK, WorkerStatus
from .server import EngineRefusal, EngineServer, HttpServer, Pause
from .worker import Worker

__all__ = [
    "LOOK",
    "Engine",
    "EngineRefusal",
    "EngineServer",
    "Fleet",
    "HttpServer",
    "Model",
    "Pause",
    "PushFailed",
    "Worker",
    "WorkerStatus",
]
