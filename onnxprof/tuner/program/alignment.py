"""Pairs the lines of two texts with the fewest insertions, deletions and substitutions.

difflib needs lines that are exactly equal, and gives up on those that repeat often. A program's
lines may match within a tolerance, and are often all alike. This is the furthest-reaching-diagonal
algorithm for edit distance, which is quick when there are few edits.
"""

from collections.abc import Callable

# After this many comparisons beyond one for each line, the rest are paired in order.
MOST_COMPARISONS = 300_000
# Lines that are paired from here on: a place in each text, how many, and the pairs before them.
_Pairs = tuple[int, int, int, "_Pairs | None"]


def aligned(first: int, second: int, match: Callable[[int, int], bool]) -> list[int | None]:
    """For each of the `first` lines, the place of its partner among the `second`, if it has one."""
    room = MOST_COMPARISONS + first + second
    # By the second place less the first: how far the first text has been read, and the pairs made.
    reached: dict[int, tuple[int, _Pairs | None]] = {}
    starts: dict[int, tuple[int, _Pairs | None]] = {0: (0, None)}
    while True:
        for shift, (start, pairs) in starts.items():
            end = start
            while end < first and end + shift < second and match(end, end + shift):
                end += 1
            room -= end - start + 1
            reached[shift] = end, (start, start + shift, end - start, pairs)
        if room < 0 or reached.get(second - first, (-1,))[0] == first:
            break
        starts = {}
        for shift, (end, pairs) in reached.items():
            substituted = (shift, end + 1, (end, end + shift, 1, pairs))
            for new, start, made in (
                substituted,
                (shift - 1, end + 1, pairs),
                (shift + 1, end, pairs),
            ):
                known = max(starts.get(new, (-1,))[0], reached.get(new, (-1,))[0])
                if known < start <= first and start + new <= second:
                    starts[new] = start, made
    shift = max(reached, key=lambda shift: (2 * reached[shift][0] + shift, -abs(shift)))
    end, pairs = reached[shift]
    rest: _Pairs | None = (end, end + shift, min(first - end, second - end - shift), pairs)
    partners: list[int | None] = [None] * first
    while rest:
        start, other, count, rest = rest
        partners[start : start + count] = range(other, other + count)
    return partners
