"""Who a script's clients are, and the line that tells its user what was understood of the federation."""

from collections.abc import Collection, Sequence

from fltest._base.rounds import ClientId
from fltest.apps.loops.rounds import NOT_SEEN, Group
from fltest.apps.loops.turns import Data, Turn


class Roster:
    """Knows each client by the mark of its data. `ids` has its name under that mark, and `sizes` its examples."""

    def __init__(self) -> None:
        self.ids: dict[object, ClientId] = {}
        self.sizes: dict[ClientId, int] = {}
        self._counted: list[Data] = []
        self._population = 0
        self._drawn: list[int] = []  # how many trained, in each round
        self._personal: list[str] = []
        self._reset: set[str] = set()
        self._without_formula = ""

    @property
    def count(self) -> int:
        """How many clients there are, as far as that shows."""
        return max(self._population, len(self.sizes))

    def same_rows(self, data: Data) -> Data:
        """Without a loader, a client is known by having most of the same rows."""
        assert isinstance(data.mark, frozenset)
        for known in self._counted:
            if isinstance(known.mark, frozenset) and len(known.mark & data.mark) > 0.9 * len(known.mark | data.mark):
                return known
        self._counted = [*self._counted[-1000:], data]
        return data

    def add_round(self, group: Group, turns: Sequence[Turn]) -> list[ClientId]:
        """Hear of a round's turns, and return the name of each one's client."""
        ids: list[ClientId] = []
        for turn in turns:  # a sampler may draw with replacement
            own = self._id_of(turn.data)
            ids.append(own if own not in ids else f"{own} in turn {len(ids) + 1}")
        self._drawn.append(len(turns))
        self._reset.update(group.reset)
        self._personal = [name for name in self._personal or group.personal if name not in self._reset]
        return ids

    def add_unjudged(self, group: Group) -> None:
        """Hear that no aggregate of this round was found."""
        if group.why != NOT_SEEN:
            self._without_formula = f"; {group.why}"

    def _id_of(self, data: Data) -> ClientId:
        """A client has the script's own number if that shows, and otherwise a name in the order of arrival."""
        if data.mark not in self.ids:
            is_free = data.member is not None and data.member.number not in self.ids.values()
            self.ids[data.mark] = data.member.number if data.member and is_free else f"#{len(self.ids) + 1}"
        self.sizes[self.ids[data.mark]] = data.size
        self._population = max(self._population, len(data.member.sizes) if data.member else 0)
        return self.ids[data.mark]

    def understood(self) -> str:
        """Return the federation in one line, but for its server's step."""
        of = f" of {self.count}" if self._population >= len(self.sizes) else f" of at least {self.count}"
        clients = _span(self._drawn) + (of if self.count > min(self._drawn) else "")
        personal = self._personal
        kept = f"; {len(personal)} tensors stay with the clients, such as {personal[0]}" if personal else ""
        rounds, sizes = f"{len(self._drawn)} round{'s' * (len(self._drawn) != 1)}", _span(self.sizes.values())
        return f"{rounds}; {clients} clients in each, with {sizes} examples{kept}{self._without_formula}"


def _span(values: Collection[int]) -> str:
    return f"{min(values):,}" + (f" to {max(values):,}" if max(values) > min(values) else "")
