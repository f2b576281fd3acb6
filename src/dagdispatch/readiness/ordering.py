"""A task's place in its run's order as one integer, which is all that admission compares.

From the most significant: the rank of the submitted task that it is or belongs to; then, among
members, weight and the longest remaining path, as the planner has it; then its position.
"""

from typing import Final

_PATH_SHIFT: Final = 32
_WEIGHT_SHIFT: Final = _PATH_SHIFT + 40
RANK_SHIFT: Final = _WEIGHT_SHIFT + 40
_FIELD: Final = (1 << 40) - 1
_WITHIN_RANK: Final = (1 << RANK_SHIFT) - 1


def member_order(weight: float, path: int, position: int) -> int:
    """Its order within its group's rank. `path` is in milliseconds; weights count to 0.001."""
    lightness = round(max(0, min(_FIELD // 2 - weight * 1000, _FIELD)))
    return lightness << _WEIGHT_SHIFT | _FIELD - min(path, _FIELD) << _PATH_SHIFT | position


def path_of(member: int) -> int:
    return _FIELD - (member >> _PATH_SHIFT & _FIELD)


def with_rank(order: int, rank: int) -> int:
    return rank << RANK_SHIFT | order & _WITHIN_RANK
