"""What has become of a published version in each group, as a publisher sees it."""

from dataclasses import dataclass, field

from .._membership import Cause, Roster, Stamp, View, is_group


@dataclass(eq=False)
class Delivery:
    """Which groups have applied one version, which were dropped, and which are still awaited."""

    version: int
    awaited: set[str]
    run: int | None = None  # unknown until every trainer rank has joined
    delivered: set[str] = field(default_factory=set)
    dropped: dict[str, str] = field(default_factory=dict)

    @property
    def late(self) -> set[str]:
        return self.awaited - self.delivered - self.dropped.keys()

    def done(self, min_groups: int) -> bool:
        return not self.late and len(self.delivered) + len(self.dropped) >= min_groups

    def observe(self, roster: Roster, groups: "Groups") -> None:
        """Outcomes are kept, since a group's records go when it does."""
        if self.run is not None:
            stamp = Stamp(self.run, self.version)
            for name, progress in roster.progress.items():
                applied, setback = progress.applied, progress.setback
                if name in self.delivered or not (name in groups.live or name in self.awaited):
                    continue
                if setback and setback.stamp == stamp:
                    self.dropped[name] = setback.reason
                elif applied and applied.run == self.run and applied >= stamp:
                    self.delivered.add(name)
                    self.dropped.pop(name, None)
                elif setback and setback.stamp.run == self.run and setback.stamp > stamp:
                    self.dropped[name] = setback.reason
        for name in self.late - groups.live.keys():
            self.dropped[name] = groups.lost.get(name, "its records are gone")


class Groups:
    """The groups that can take a version, and why the others cannot."""

    def __init__(self) -> None:
        self.live: dict[str, View] = {}
        self.lost: dict[str, str] = {}  # since the last publish
        self._unclean: set[str] = set()
        self._seen = -1
        self._standing: dict[str, object] = {}  # the structure in which each live group was last looked at

    def observe(self, roster: Roster) -> None:
        if self._seen == roster.structure:
            return
        self._seen = roster.structure
        before, self.live = self.live, {}
        standing, self._standing = self._standing, {}
        for name in filter(is_group, roster.views.keys() | before.keys()):
            view, structure = roster.views.get(name), roster.structure_of(name)
            if view and (standing.get(name) == structure or _stands(roster, view, known=name in before)):
                self.live[name], self._standing[name] = view, structure
            elif name in before and view is None and roster.settling:
                self.live[name] = before[name]
            elif name in before:
                gone = [member for member in before[name].members if member not in roster.members]
                causes = "; ".join(roster.fate(member) for member in gone[:3])
                self.lost[name] = view.reason if view and not view.active else causes or "it was set aside"
                if any(m not in roster.departed or roster.departed[m].cause != Cause.LEFT for m in gone):
                    self._unclean.add(name)

    def begin(self, version: int) -> Delivery:
        """A group that died since the last publish is in this version's report too."""
        dropped = {name: self.lost[name] for name in self._unclean - self.live.keys()}
        self.lost, self._unclean = {}, set()
        return Delivery(version, set(self.live), dropped=dropped)

    def reported(self, delivery: Delivery) -> None:
        """A death is in one report only."""
        self._unclean -= {name for name, reason in delivery.dropped.items() if self.lost.get(name) == reason}


def _stands(roster: Roster, view: View, *, known: bool) -> bool:
    """Whether the group is active, or will be once its members have caught up with the latest deaths."""
    present = [roster.members[member] for member in view.members if member in roster.members]
    count = len(present) + sum(roster.awaited(member) for member in view.members)
    floor = max((member.min_world_size or len(view.seats) for member in present), default=len(view.members))
    return view.active and count >= max(floor, 1) and (known or bool(present))
