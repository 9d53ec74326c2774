"""Where a training rank is in its step."""

import enum


class StepPhase(enum.Enum):
    """What a rank is doing for the present step."""

    REGROUPING = enum.auto()  # it has no epoch to run in
    READY = enum.auto()  # between two steps
    COMPUTING = enum.auto()  # in the caller's function
    VOTING = enum.auto()  # it has its gradients, so it can apply them if any other rank does
    APPLYING = enum.auto()

    def to(self, following: "StepPhase") -> "StepPhase":
        if following not in _TRANSITIONS[self]:
            raise AssertionError(f"a step cannot go from {self.name} to {following.name}")
        return following


# Any failure leads to REGROUPING. There a rank may learn that the others have applied the step that it voted for.
_TRANSITIONS = {
    StepPhase.REGROUPING: {StepPhase.REGROUPING, StepPhase.READY, StepPhase.APPLYING},
    StepPhase.READY: {StepPhase.REGROUPING, StepPhase.COMPUTING},
    StepPhase.COMPUTING: {StepPhase.REGROUPING, StepPhase.VOTING},
    StepPhase.VOTING: {StepPhase.REGROUPING, StepPhase.APPLYING},
    StepPhase.APPLYING: {StepPhase.REGROUPING, StepPhase.READY},
}
