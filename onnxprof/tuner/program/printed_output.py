"""Compares what a program printed with what it printed when it used its original models.

Words and integers must be equal. Decimal numbers may differ within a tolerance. Timings, and
whatever varies between runs with the original models, are ignored.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache
from operator import attrgetter

import numpy as np

from onnxprof.results.program_validation import Difference
from onnxprof.tuner.program.alignment import aligned

# One number may move this many times as far as the numbers of its column may on average.
SINGLE_MOVE = 10
# A line with this many decimal numbers is a vector, and they all make one column.
VECTOR = 8
# If this many numbers of a column differ between unchanged runs, and this share, all of them can.
VARYING, VARYING_SHARE = 3, 0.2
# A text holds answers if it is irregular this many times, or has so many different kinds of line.
# A banner, a progress count or a list of file names does neither.
IRREGULAR, KINDS_OF_LINE = 3, 12

_TOKEN = re.compile(
    r"(?P<clock>\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?)?|\d+:\d\d:\d\d(?:[.,]\d+)?)"
    r"|(?P<number>(?<![\w.])[-+]?(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:[eE][-+]?\d{1,2})?"
    r"(?=(?:[mµun]?s|sec|it|x|fps|px|[kKMG]?B)?(?!\w)))|\w+|\S",
)
_UNIT = re.compile(r"\s*([mµun]?s|sec|secs|seconds|milliseconds|min|minutes)\b", re.I)
_FILE_OR_DIGITS = re.compile(r"(?<!\S)\S*(?:/\S*|\.[A-Za-z]\w{1,4}\b)|[-+]?\d[\d.e+-]*")
_WORD = re.compile(r"[^\W\d_eE]")
_TIME_BEFORE = re.compile(
    r"\b(?!start|begin|end)\w*(took|elapsed|latency|throughput|speed|time|duration|seconds|fps)"
    r"(_\w+)?\W{0,4}$",
    re.I,
)
_TIME_AFTER = re.compile(
    rf"\s*(fps\b|\w*\s?(/|per )s(ec|econd)?\b)|{_UNIT.pattern}\s*(elapsed|per|/)", re.I
)

# A decimal number's column, and how far the number moved relative to that column's size.
_Move = tuple[tuple[int, int], float]


@dataclass(frozen=True)
class _PrintedLine:
    text: str

    @cached_property
    def tokens(self) -> list[re.Match[str]]:
        return list(_TOKEN.finditer(self.text))

    @cached_property
    def pattern(self) -> str:
        """Return the line with each decimal number, date and time of day replaced by #."""
        return " ".join("#" if _is_decimal(t) or t["clock"] else t[0] for t in self.tokens)

    @cached_property
    def numbers(self) -> list[tuple[int, tuple[str, int], bool]]:
        """List each number in the line as (token index, column id, whether it looks like a timing).

        Numbers on different lines share a column id if they have the same neighboring tokens and
        the same count of numbers after them.
        """
        places = [at for at, token in enumerate(self.tokens) if token.lastgroup]
        kinds = [token.lastgroup or token[0] for token in self.tokens]
        has_words, numbers = bool(_WORD.search(self.text)), []
        for later, at in enumerate(reversed(places)):
            # A time is known by its unit, and any other number by the word before it.
            before = [] if self._has_unit(at) else kinds[max(at - 4, 0) : at]
            around = list(filter(str.isidentifier, before))[-1:] + kinds[at : at + 2]
            numbers.append((at, (repr(around), later), has_words and self.reads_as_time(at)))
        return numbers

    def _has_unit(self, at: int) -> bool:
        return bool(_UNIT.match(self.text, self.tokens[at].end()))

    @cached_property
    def decimals(self) -> dict[int, tuple[int, int]]:
        """Map the token index of each decimal number in the line to a column id.

        The id is (count of decimal numbers in the line, index among them). In a line with `VECTOR`
        or more of them, all share one id.
        """
        places = [at for at, token in enumerate(self.tokens) if _is_decimal(token)]
        return {at: (len(places), n * (len(places) < VECTOR)) for n, at in enumerate(places)}

    def reads_as_time(self, at: int) -> bool:
        start, end = self.tokens[at].span()
        before, after = self.text[max(start - 40, 0) : start], self.text[end : end + 30]
        # Two times in one line are more often a start and an end.
        near = range(max(at - 8, 0), min(at + 9, len(self.tokens)))
        is_duration = [i for i in near if self.tokens[i]["number"] and self._has_unit(i)] == [at]
        return bool(is_duration or _TIME_BEFORE.search(before) or _TIME_AFTER.match(after))


def _is_decimal(token: re.Match[str]) -> bool:
    return bool(token["number"] and re.search(r"\.\d|[eE]", token[0]))


# Every run prints mostly the same lines, so each is only read once.
_line = lru_cache(maxsize=40_000)(_PrintedLine)


def _lines(text: str, in_order: bool) -> list[_PrintedLine]:
    """Split text into non-blank lines, keeping only the final state of a redrawn progress bar."""
    drawn = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
    lines = [_line(line) for line in drawn if line.strip()]
    return lines if in_order else sorted(lines, key=lambda line: (line.pattern, line.text))


class _UnchangedText:
    """A program's printed lines with its original models, and the tokens to ignore in them."""

    def __init__(self, texts: Sequence[str], in_order: bool) -> None:
        self.in_order = in_order
        self.lines, *others = (_lines(text, in_order) for text in texts)
        # How many lines a run can add by itself.
        self.spare = 2 * max((abs(len(other) - len(self.lines)) for other in others), default=0)
        # For each line's index, the indices of its tokens that vary. None stands for all of them.
        self.ignored: dict[int, set[int] | None] = defaultdict(set)
        for other in others:
            for index, twin in enumerate(self._twins(other)):
                self._note(index, twin)
        # How much varies, by which `_reference` picks an order. A word counts like a whole line.
        self.varying = sum(
            1000
            if places is None or any(not self.lines[index].tokens[at].lastgroup for at in places)
            else len(places)
            for index, places in self.ignored.items()
        )

    def _twins(self, other: list[_PrintedLine]) -> Sequence[_PrintedLine | None]:
        """Return each line's counterpart in another run with the original models, or None."""
        if len(other) == len(self.lines):
            return other
        texts = {line.text for line in other}
        by_text = 2 * sum(line.text in texts for line in self.lines) > len(self.lines)
        key = attrgetter("text" if by_text else "pattern")
        return self.paired(other, lambda at, twin: key(self.lines[at]) == key(twin))

    def paired(
        self, other: list[_PrintedLine], matches: Callable[[int, _PrintedLine], bool]
    ) -> list[_PrintedLine | None]:
        """Return, for each of `self.lines`, the line of `other` that aligns with it, or None."""
        places = aligned(len(self.lines), len(other), lambda a, b: matches(a, other[b]))
        return [None if place is None else other[place] for place in places]

    @cached_property
    def has_answers(self) -> bool:
        """Return whether the lines look like a program's results, and not just its progress."""
        irregular, previous = 0, ""
        # For each kind of line, the numbers that it last held and the kind that followed it.
        numbers: dict[str, list[float]] = {}
        followers: dict[str, str] = {}
        for index, line in enumerate(self.lines):
            if (ignored := self.ignored[index]) is None:
                continue
            tokens = [token for at, token in enumerate(line.tokens) if at not in ignored]
            text = line.text
            for start, end in sorted((line.tokens[at].span() for at in ignored), reverse=True):
                text = f"{text[:start]}0{text[end:]}"
            kind = " ".join(_FILE_OR_DIGITS.sub("#", text).split())
            values = [float(token[0]) for token in tokens if token["number"]]
            irregular += any(map(float.__lt__, values, numbers.get(kind, ())))
            irregular += followers.get(previous, kind) != kind
            irregular += IRREGULAR * (sum(map(_is_decimal, tokens)) >= VECTOR)
            numbers[kind], followers[previous], previous = values, kind, kind
        return irregular >= IRREGULAR or len(numbers) >= KINDS_OF_LINE

    @cached_property
    def sizes(self) -> dict[tuple[int, int], float]:
        """Return the 90th percentile of the absolute values in each column of decimal numbers.

        This is the least divisor for a relative change, so that values near 0 do not inflate it.
        """
        values = defaultdict(list)
        for index, line in enumerate(self.lines):
            for at, column in line.decimals.items():
                if (ignored := self.ignored[index]) is not None and at not in ignored:
                    values[column].append(abs(float(line.tokens[at][0])))
        return {key: float(np.percentile(values[key], 90, method="lower")) for key in values}

    def moves(self, index: int, twin: _PrintedLine, most: float) -> list[_Move] | None:
        """Return the relative change of each decimal number from line `index` to the line `twin`.

        Return None if other tokens differ, or if a number changed by more than `most`.
        """
        line, ignored = self.lines[index], self.ignored[index] or set()
        if twin.text == line.text:
            return [(column, 0.0) for at, column in line.decimals.items() if at not in ignored]
        if len(twin.tokens) != len(line.tokens):
            return None
        columns, moves = line.decimals, []
        for at, (a, b) in enumerate(zip(line.tokens, twin.tokens, strict=True)):
            if at in ignored:
                continue
            are_numbers = a["number"] and b["number"]
            if are_numbers and (_is_decimal(a) or _is_decimal(b)):
                column, gap = columns.get(at, (0, 0)), abs(float(a[0]) - float(b[0]))
                size = max(abs(float(a[0])), self.sizes.get(column, 0)) or 1
                # The least difference can tip the last printed digit.
                digit = 10.0 ** min(int(Decimal(n).as_tuple().exponent) for n in (a[0], b[0]))
                if gap > most * size + 1.001 * digit:
                    return None
                moves.append((column, gap / size))
            elif a[0] != b[0] and not (are_numbers and Decimal(a[0]) == Decimal(b[0])):
                return None
        return moves

    def _note(self, index: int, twin: _PrintedLine | None) -> None:
        line = self.lines[index]
        if twin and twin.text == line.text:
            return
        if not twin or len(twin.tokens) != len(line.tokens):
            self.ignored[index] = None
        elif (places := self.ignored[index]) is not None:
            pairs = enumerate(zip(line.tokens, twin.tokens, strict=True))
            places.update(at for at, (a, b) in pairs if a[0] != b[0])

    def ignore_times(self) -> None:
        """Also ignore numbers that look like timings, even if they were equal in every run."""
        # Two times can be equal by chance, and a faster program is meant to change them.
        members, varied, timed = (Counter[tuple[str, int]]() for _ in range(3))
        numbers = [
            (places, *number)
            for index, line in enumerate(self.lines)
            if (places := self.ignored[index]) is not None
            for number in line.numbers
        ]
        for places, at, column, is_time in numbers:
            members[column] += 1
            varied[column] += at in places
            timed[column] += is_time
        for places, at, column, is_time in numbers:
            # Many times that never vary are answers, such as where in a recording speech begins.
            lone_time = is_time and (timed[column] <= VARYING or varied[column])
            if lone_time or varied[column] >= max(VARYING, VARYING_SHARE * members[column]):
                places.add(at)


@lru_cache(maxsize=8)
def _reference(unchanged: tuple[str, ...]) -> _UnchangedText:
    """Parse the texts printed with the original models, sorting the lines if their order varies."""
    reference = _UnchangedText(unchanged, True)
    if reference.varying:
        reference = min(reference, _UnchangedText(unchanged, False), key=attrgetter("varying"))
    reference.ignore_times()
    return reference


def difference(unchanged: Sequence[str], text: str, tolerance: float) -> Difference:
    """Compare `text` line by line with the texts that a program printed with its original models.

    `tolerance` is the mean relative change allowed in each column of decimal numbers.
    """
    reference = _reference(tuple(dict.fromkeys(unchanged)))
    lines, most_move = _lines(text, reference.in_order), SINGLE_MOVE * tolerance

    def matches(index: int, twin: _PrintedLine) -> bool:
        if reference.ignored[index] is None or twin.text == reference.lines[index].text:
            return True
        return reference.moves(index, twin, most_move) is not None

    twins, compared, changed = reference.paired(lines, matches), 0, 0
    moves: dict[tuple[int, int], list[float]] = defaultdict(list)
    for index, (line, twin) in enumerate(zip(reference.lines, twins, strict=True)):
        if (ignored := reference.ignored[index]) is None or len(ignored) == len(line.tokens):
            continue
        compared += 1
        own = reference.moves(index, twin, most_move) if twin else None
        changed += own is None
        for column, move in own or ():
            moves[column].append(move)
    added = max(len(lines) - sum(twin is not None for twin in twins) - reference.spare, 0)
    return Difference(
        lines=compared + added,
        changed=changed + added,
        moved=max((float(np.mean(column)) for column in moves.values()), default=0.0),
        ignored=sum(1 if places is None else len(places) for places in reference.ignored.values()),
        has_answers=reference.has_answers,
    )
