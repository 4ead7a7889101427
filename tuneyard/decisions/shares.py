"""How searches divide a cluster: by dominant resource fairness (Ghodsi et al. 2011)."""

from collections.abc import Mapping, Sequence

from pydantic import BaseModel

Resources = Mapping[str, float]

TURN = 30
"""Seconds for which a search that has had to wait goes before others that wait."""
_STARVED = 10
_IN_TURN, _WAITS, _PAST_TURN = range(3)


class Claim(BaseModel):
    """What one search tells the others."""

    search: str
    need: dict[str, float]
    """For one trial, on average."""
    wants: int
    """How many trials it could run now."""
    trials: int = 0
    """How many have a worker."""
    held: dict[str, float] = {}
    since: float = 0
    """When it last got its first worker, or lost its last."""
    at: float = 0

    @property
    def turn(self) -> tuple[float, float, str]:
        """Where there is not room for all, the lowest goes first."""
        if not self.trials:
            return _WAITS, self.since, self.search
        return _IN_TURN if self.at - self.since < TURN else _PAST_TURN, -self.trials, self.search

    @property
    def is_starved(self) -> bool:
        return bool(self.wants and not self.trials and self.at - self.since > _STARVED)


def shares(capacity: Resources, claims: Sequence[Claim]) -> dict[str, int]:
    """How many trials each search may run. The next always goes to the one that has least.

    One whose trial cannot fit gets one all the same, to hold its place in Ray's queue. The sums
    know nothing of nodes, so a share may lie scattered over several. While a search cannot use
    its share, those that have had their turn give up one worker after another.
    """
    free, given = dict(capacity), {claim.search: 0 for claim in claims}

    def fits(claim: Claim) -> bool:
        return all(free.get(name, 0) + 1e-6 >= amount for name, amount in claim.need.items())

    def has(claim: Claim) -> float:
        parts = (amount / capacity[name] for name, amount in claim.need.items() if amount)
        return given[claim.search] * max(parts, default=0)

    too_large = {claim.search: 1 for claim in claims if not fits(claim)}
    in_turn = sorted(claims, key=lambda claim: claim.turn)
    while hungry := [one for one in in_turn if given[one.search] < one.wants and fits(one)]:
        chosen = min(hungry, key=has)
        given[chosen.search] += 1
        free |= {name: free.get(name, 0) - amount for name, amount in chosen.need.items()}
    if any(claim.is_starved and given[claim.search] for claim in claims):
        for claim in (one for one in claims if one.turn[0] == _PAST_TURN):
            given[claim.search] = min(given[claim.search], claim.trials - 1)
    return given | too_large
