"""The errors that a job raises, apart from the transport's."""


class LayoutError(ValueError):
    """Names, shapes, dtypes or ranks do not fit together, or boxes leave a gap or overlap."""

    def __init__(
        self, message: str, tensor: str | None = None, members: tuple[str, ...] = (), kind: str = "layout"
    ) -> None:
        super().__init__(message)
        self.tensor = tensor
        self.members = members  # the ids of the trainer ranks that differ from the others on it
        self.kind = kind  # or "shape" if a destination's differs, or "dispute" if trainer ranks differ


class Dropped(RuntimeError):
    """This member was dropped from the job. Enter a new publisher or subscriber to join again."""


class GroupChanged(RuntimeError):
    """What was staged belongs to a group layout that is gone. Fetch again."""


class RunFinished(Exception):
    """The trainer called `finish()`, and this subscriber has its last version."""


class ShardLost(Exception):
    """No live rank holds some of the training state, so training cannot go on without a checkpoint."""
