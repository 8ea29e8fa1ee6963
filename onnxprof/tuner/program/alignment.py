"""Pairs the lines of two texts with the fewest insertions, deletions and substitutions.

difflib needs lines that are exactly equal, and gives up on those that repeat often. A program's
lines may match within a tolerance, and are often all alike. This is the furthest-reaching-diagonal
algorithm for edit distance, which is quick when there are few edits.
"""

from collections.abc import Callable

# After this many comparisons beyond one for each line, the rest are paired in order.
MAX_COMPARISONS = 300_000
# A run of paired lines: its start in each text, its length, and the run before it.
_Pairs = tuple[int, int, int, "_Pairs | None"]


def aligned(first: int, second: int, match: Callable[[int, int], bool]) -> list[int | None]:
    """Align two texts of `first` and `second` lines, where `match` compares two lines by index.

    For each line of the first text, return the index of its partner in the second, or None.
    """
    room = MAX_COMPARISONS + first + second
    # For each diagonal (second index less first): how far the first text is read, and the pairs.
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
            deleted, inserted = (shift - 1, end + 1, pairs), (shift + 1, end, pairs)
            for new, start, made in (substituted, deleted, inserted):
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
