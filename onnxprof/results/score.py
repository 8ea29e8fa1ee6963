"""The saved quality of a changed model and of the original, with a confidence interval."""

import math

from msgspec import Struct

# The 95% intervals reach this many standard errors to each side.
Z = 1.96
MAX_NEEDED = 10**7
# An accuracy loss above this means that the model is broken, whatever limit is set.
BROKEN_LOSS = 0.1


class Score(Struct, frozen=True, omit_defaults=True):
    """A model's quality before and after a change, by one metric in which higher is better."""

    metric: str
    outputs: tuple[str, ...]
    before: float
    after: float
    samples: int
    # The standard deviation of a sample's part in the loss, and the most that one sample is assumed
    # to add to it. The second keeps the interval open when no sample has lost anything yet.
    deviation: float
    step: float
    # What both were compared with: "" for the original's outputs, "labels", "another run" of a
    # model that is random by design, or "function" for whatever the user's own metric does.
    against: str = ""
    # Further figures, and a sentence on why this one may mislead.
    details: str = ""
    doubt: str = ""
    # The loss that the scores' margins predict. With few samples, that is better than a count.
    predicted: float = 0.0

    @property
    def drop(self) -> float:
        return self.before - self.after

    @property
    def standard_error(self) -> float:
        return self.deviation / math.sqrt(self.samples)

    @property
    def likely_drop(self) -> float:
        """Return a cautious estimate of the accuracy loss on unseen data.

        It is the measured loss plus one standard error, or `predicted` if that is larger.
        """
        return max(self.drop + self.standard_error, self.predicted)

    def interval(self, samples: int | None = None) -> tuple[float, float]:
        """Return the 95% Wilson interval of the accuracy loss, optionally for a new sample size."""
        count = samples or self.samples
        shift = Z**2 * self.step / (2 * count)
        half_width = math.sqrt(Z**2 * self.deviation**2 / count + shift**2)
        # Against the original's own outputs, no sample can gain.
        plain = max(self.drop - Z * self.deviation / math.sqrt(count), 0)
        low = self.drop - half_width - shift if self.against else plain
        high = self.drop + half_width + shift
        if self.against != "function":
            low, high = max(low, self.before - 1), min(high, self.before)
        return min(low, self.drop), max(high, self.drop)

    def samples_needed(self, limit: float) -> int | None:
        """Estimate how many samples would show whether the accuracy loss is within `limit`.

        Return None if that would take more than `MAX_NEEDED`.
        """
        count = self.samples
        while count <= MAX_NEEDED:
            low, high = self.interval(count)
            if not low <= limit < high:
                return count
            count = math.ceil(count * 1.05)
        return None
