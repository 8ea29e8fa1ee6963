"""Holds the constants that set how a search spends its time, and orders and judges its trials.

Estimates of how long a step takes are in `costs`. Each numerical tolerance is defined in the module
that uses it.
"""

from dataclasses import dataclass

from onnxprof.bench.comparison import Stop


@dataclass(frozen=True)
class Policy:
    # --- Shares of the budget

    # For running each sample once, profiling the baseline, and screening passes on its layers.
    survey_share: float = 0.015
    profile_share: float = 0.2
    screening_share: float = 0.1
    # For one candidate's calls on the calibration, selection, and validation or test set.
    calibration_share: float = 0.02
    selection_share: float = 0.005
    validation_share: float = 0.015
    # An accuracy loss needs more samples than an error does, so the last two get this much more.
    loss_factor: int = 4
    # A confidence bound on a loss needs hundreds of samples.
    bound_share: float = 0.15
    # For finding the layers that are sensitive to quantization.
    sensitivity_share: float = 0.06
    # For timing the variants of a pass on single layers.
    variants_share: float = 0.2
    # For the rounds of one trial.
    trial_share: float = 0.04
    # For confirming the winner, and the most that is held back to restart its workers.
    confirmation_share: float = 0.12
    most_confirmation_share: float = 0.2
    # The most that is held back for the changes that need other code, such as a CUDA graph.
    code_change_share: float = 0.25
    # A confirmation may take this many times as long as was held back for it.
    confirmation_overrun: float = 1.5
    # With many samples, one pass through the timed ones takes this share of a confirmation.
    pass_share: float = 0.02
    # Where a trial must cover quick samples and slow ones, a pass through them takes this long.
    pass_s: float = 0.15
    # A trial is stopped once it has taken this many times its estimate, and this share of the time.
    overrun_factor: int = 3
    overrun_share: float = 0.4

    # --- The order of trials. Each gain is a guess at the share of a call that a change saves.

    # The gain of most options; of fewer threads on a short call; of a provider or a larger batch.
    least_gain: float = 0.03
    small_gain: float = 0.08
    large_gain: float = 0.3
    # A change that is tried again beside others, or a second quantizer, gains this share as much.
    repeat_discount: float = 0.25
    # For each quantizer that was too inaccurate, the others' gains are multiplied by this.
    miss_discount: float = 0.5
    # A change that is not expected to catch up with the best counts for this share of its gain.
    behind_discount: float = 0.1
    # A change that should wait until the end counts for this share.
    last_discount: float = 0.01
    # A trial that noise left open is made this many times in all.
    most_attempts: int = 3
    # No other change will turn one that was this many times slower into a gain.
    hopeless_ratio: float = 1.5
    largest_batch: int = 256
    # Fewer threads seldom help a call that takes longer than this for each core.
    short_call_s: float = 0.005
    # In a longer call of fixed shapes, allocating memory and waking threads cost next to nothing.
    long_call_s: float = 0.05

    # --- Short trials

    # One ends after this long or this many rounds. A close one goes on for some times as long.
    short_trial_s: float = 0.15
    short_rounds: int = 5
    close_factor: int = 3
    # A candidate gets a full trial if it takes under this share of the best's time.
    promising: float = 0.97
    # So does one whose times were so noisy that they could hide this speed-up.
    hidden_gain: float = 1.3
    # Variants are not timed on layers that take less than this share of a call.
    least_layer_share: float = 0.005

    # --- Judging a trial

    # One process can be this much faster than another by chance, so a smaller gain is timed twice.
    process_noise: float = 1.15
    # A smaller speed-up than this is not worth further rounds.
    worthwhile: float = 1.06
    # A trial ends early on a difference beyond that noise, and later on any verdict.
    least_rounds: int = 3
    verdict_rounds: int = 6
    most_rounds: int = 14
    # A confirmation aims for this many restarts, and gains little from more than the second number.
    planned_restarts: int = 5
    most_restarts: int = 10
    # A pass for the load is kept if it shortens that by this factor.
    load_gain: float = 1.5
    # The p95 of a short trial can be over its limit by this factor through noise alone.
    noisy_tail: float = 1.3
    # The chance that a loss over the limit passes the first validation, and any later one.
    first_risk: float = 0.04
    later_risks: float = 0.01
    # A candidate that is over a limit is still timed for the Pareto front, up to this loss.
    most_timed_loss: float = 0.25

    # --- Mixed precision

    # A mixed-precision model aims at this share of the limit, to leave a margin for unseen samples.
    mixed_margin: float = 0.88
    most_mixed_attempts: int = 3
    # The least and the most of one attempt's error that the next one aims for.
    mixed_steps: tuple[float, float] = (0.25, 0.8)
    # An accuracy loss grows with about this power of the error.
    loss_power: float = 1.5
    # With less than this share of the whole saving left, no mixed-precision model is built.
    least_mixed_share: float = 0.15

    # --- Experiments, in one process. They only look for speed-ups of 1.2 or more.

    experiment_stops: tuple[Stop, ...] = (Stop(3, 0.7, 1 / 1.2), Stop(6, 1, 1 / 1.2))
    experiment_rounds: int = 12
    # One experiment may take this share of the time that is left.
    one_experiment_share: float = 0.6

    # --- Capacity

    # The share of the budget for finding the rate.
    capacity_share: float = 0.5
    # The shares of the time that is left for a short try of a rate, and for a confirmation.
    rate_try_share: float = 0.13
    rate_confirmation_share: float = 0.3
    most_rate_tries: int = 3
    most_rate_confirmations: int = 5
    # Rates within this factor count as the same. After a miss, the rate falls to the second.
    close_rates: float = 1.05
    back_off: float = 0.8
    # A rate is safe if its p99 is within this share of the limit, and if a simulated queue meets
    # the limit with calls this much slower. A shared machine often slows by that much.
    p99_headroom: float = 0.8
    slowdown: float = 1.4

    # --- Programs

    # The most models to search, and the least share of all calls' time that is worth a search.
    most_models: int = 6
    # When a program's results change, each of this many changes is tried as the cause.
    most_suspects: int = 6
    least_model_share: float = 0.02
    # A model's search should get the first, and is not started with less than the second.
    least_search_s: float = 20.0
    shortest_search_s: float = 5.0
    # A winner that changes the outputs must take at most this share of the original's time.
    worth_a_loss: float = 0.9
    # Once a change has altered the program's results, the error limit is this share of its error.
    tighter_error: float = 0.6
    # With lossy changes, this share of the time is reserved in case one alters those results.
    second_try_share: float = 0.15
    # No command is run more often than the first, nor with more sets of winners than the second.
    most_runs: int = 40
    most_winner_sets: int = 5
    # The pairs of runs that are timed: about this share of the budget, within these numbers.
    pairs_share: float = 0.2
    least_pairs: int = 3
    most_pairs: int = 8
    # All runs get this share of the time at most, if one pair will do that.
    most_runs_share: float = 0.65
    program_stop: Stop = Stop(4, width=0.03)
    # A setting for the whole program gets `least_pairs`, unless it is clear before that.
    setting_stop: Stop = Stop(2, 1, 1 / 1.1)

    @property
    def trial_stops(self) -> tuple[Stop, ...]:
        beyond_noise = Stop(self.least_rounds, 1 / self.process_noise, self.process_noise)
        return beyond_noise, Stop(self.verdict_rounds, 1, 1 / self.worthwhile)


POLICY = Policy()
