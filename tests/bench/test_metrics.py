"""Each metric is chosen from the outputs, passes a harmless change, and fails a spoiled model."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from onnxprof.bench import metrics
from onnxprof.bench.metrics.classes import edit_distance
from onnxprof.bench.metrics.scorer import Row, Scorer, paired_score, split_call
from onnxprof.bench.metrics.selection import metric_type
from onnxprof.bench.number_format import agreement_text, cosine_text
from onnxprof.errors import InputError
from onnxprof.profiler.quality_summary import quality_sentences
from onnxprof.results.case import Case
from onnxprof.results.measurement import Measurement
from onnxprof.results.settings import METRICS, make_settings
from onnxprof.runtime.workers.script.difference import relative_error
from tests.passes.fixing import normal

MASK = {"attention_mask": np.array([[1] * 6 + [0] * 4])}


def score(before, after, count=30, sample=lambda _: {}, again=None, **asked):
    """`before` makes the original's outputs from a seed, and `after` changes them."""
    rows = [
        Row(after(before(seed), seed), before(seed), sample(seed), again and again(seed))
        for seed in range(count)
    ]
    return Scorer(**asked).score(lambda: iter(rows)).score


def changing(name, change):
    return lambda outputs, seed: outputs | {name: change(outputs[name].copy(), seed).astype("f")}


def noisy(name, size):
    return changing(name, lambda x, seed: x + size * normal(*x.shape, seed=seed + 99))


def classes(seed):
    return {"out": normal(1, 10, seed=seed)}


def line(seed, stretch=0):
    """CTC's scores for six symbols, each of which lasts for one step or for two."""
    symbols = np.random.default_rng(seed).integers(1, 30, 6)
    steps = [x for symbol in symbols for x in (symbol, symbol * stretch, 0)]
    return {"out": softmax(9 * np.eye(30, dtype="f")[None, steps], 2)}


def tokens(name, width):
    return lambda seed: {name: normal(1, 10, width, seed=seed) + normal(width, seed=seed % 5)}


def spoil_padding(x, _):
    x[:, 6:] = 50
    return x


def grid(seed):
    """Boxes as YOLO gives them: a column for each, with its center, its size and three scores."""
    table = np.vstack([300 * np.random.default_rng(seed).random((2, 50)), np.full((2, 50), 40)])
    scores = np.full((3, 50), 0.01)
    scores[seed % 3, :2] = 0.8
    return {"out": np.vstack([table, scores])[None].astype("f")}


def queries(seed):
    """As DETR gives them, with a last class for no object."""
    logits = np.tile(np.float32([0, 0, 0, 6]), (1, 50, 1))
    logits[0, :2, seed % 3] = 9
    return {"logits": logits, "pred_boxes": grid(seed)["out"][:, :4].transpose(0, 2, 1) / 300}


def suppressed(seed):
    corners = np.float32([[0, 0, 40, 40], [100, 100, 160, 150], [9, 200, 50, 290]])[: 1 + seed % 3]
    count = len(corners)
    return {"boxes": corners, "labels": np.arange(count), "scores": np.full(count, 0.9, "f")}


def with_a_faint_box(outputs, _):
    more = {"boxes": [[50, 50, 70, 70]], "labels": [1], "scores": [0.06]}
    return {k: np.concatenate([x, np.array(more[k], x.dtype)]) for k, x in outputs.items()}


def blob(seed):
    mask = np.full((1, 1, 32, 32), 0.02, "f")
    mask[..., seed % 8 : 20, 5:25] = 0.97
    return {"out": mask}


def tune(seed, phase=0.0, slower=1.0):
    pitches = np.repeat(np.random.default_rng(seed).uniform(0.05, 0.6, 6), int(3000 * slower))
    return {"out": np.sin(np.cumsum(pitches) + phase).astype("f")[None, None]}


def rolled(name, axis, by=1):
    return changing(name, lambda x, _: np.roll(x, by, axis))


def faded(x, _):
    x[:, 4:] /= 2
    return x


CASES = {
    "top1": (classes, changing("out", lambda x, _: 3 * x + 5), noisy("out", 1)),
    "sequence": (line, lambda _, seed: line(seed, 1), rolled("out", 2)),
    "sequence of tokens": (
        tokens("logits", 9),
        changing("logits", spoil_padding),
        noisy("logits", 1),
    ),
    "embedding": (tokens("hidden", 96), changing("hidden", spoil_padding), noisy("hidden", 2)),
    "embedding unnamed": (
        lambda seed: {"out": normal(1, 128, seed=seed)},
        changing("out", lambda x, _: 2 * x),
        noisy("out", 0.4),
    ),
    "boxes": (grid, rolled("out", 2), changing("out", faded)),
    "boxes apart": (queries, noisy("logits", 0.1), changing("pred_boxes", lambda x, _: x + 0.1)),
    "boxes of any number": (
        suppressed,
        with_a_faint_box,
        lambda x, _: {k: v[1:] for k, v in x.items()},
    ),
    "masks": (blob, changing("out", lambda x, _: x * 0.7), rolled("out", 2, 2)),
    "audio": (tune, lambda _, seed: tune(seed, phase=2), noisy("out", 0.1)),
    "values": (
        lambda seed: {"out": normal(1, 3, 9, 9, seed=seed)},
        noisy("out", 0.002),
        noisy("out", 0.1),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_harmless_change_passes_and_a_spoiled_model_fails(case):
    before, harmless, spoiled = CASES[case]
    kept, lost = (score(before, after, sample=lambda _: MASK) for after in (harmless, spoiled))
    assert kept.metric == lost.metric == case.split()[0]
    assert kept.drop < 0.01 < 0.05 < lost.drop
    assert score(before, lambda outputs, _: outputs).drop == 0
    dead = score(
        before,
        lambda outputs, _: {k: x * (np.nan if x.dtype == "f" else 0) for k, x in outputs.items()},
    )
    assert dead.drop > 0.5


def test_the_output_that_loses_most_is_named():
    lost = score(lambda seed: classes(seed) | {"mask": blob(seed)["out"]}, rolled("mask", 2, 2))
    assert (lost.metric, lost.outputs) == ("masks", ("mask",))


def test_a_measure_that_could_not_fail_gives_way_to_the_values():
    def one_class(seed):
        return {"out": normal(1, 10, seed=seed) + 9 * np.eye(10, dtype="f")[0]}

    assert score(one_class, noisy("out", 0.5)).metric == "values"
    assert "says little" in score(one_class, noisy("out", 0.5), metric="top1").doubt


def test_neighbors_tell_what_the_cosine_hides():
    def crowded(seed):
        return {"embedding": normal(1, 64, seed=seed) + 30}

    lost = score(crowded, noisy("embedding", 2), count=60)
    assert "mean cosine 0.99" in lost.details and lost.drop > 0.2


def test_sound_is_aligned_before_it_is_compared():
    slower = score(tune, lambda _, seed: tune(seed, slower=1.03), count=4)
    assert 0.02 < slower.drop < 0.08 < 0.5 < score(tune, rolled("out", 2, 4000), count=4).drop


def test_a_random_model_is_held_against_its_own_spread():
    def voice(run):
        return lambda seed: noisy("out", 0.2)(tune(seed), seed + run)

    other = score(voice(0), lambda _, seed: voice(100)(seed), count=6, again=voice(200))
    assert other.against == "another run" and other.before < 0.9 and abs(other.drop) < 0.01
    assert score(voice(0), noisy("out", 0.6), count=6, again=voice(200)).drop > 0.1


@pytest.mark.parametrize(
    "encode", [lambda c: np.array([c]), lambda c: np.eye(10)[None, c], lambda c: np.float32([[c]])]
)
def test_with_labels_it_is_the_accuracy_before_and_after(encode):
    def sample(seed):
        scores = classes(seed)["out"]
        return {"y": encode(scores.argmin() if seed < 6 else scores.argmax())}

    worse = score(
        classes, changing("out", lambda x, seed: -x if seed > 26 else x), sample=sample, labels="y"
    )
    assert (worse.metric, worse.before, worse.after) == ("accuracy", 0.8, 0.7)


@pytest.mark.parametrize(
    ("label", "message"),
    [([10], "are 0 to 9"), (["cat"], "number of a class"), ([1, 2], "has 2 values")],
)
def test_labels_that_do_not_fit_are_refused(label, message):
    with pytest.raises(InputError, match=message):
        score(classes, noisy("out", 0), sample=lambda _: {"y": np.array(label)}, labels="y")


def test_labels_for_tokens_lines_and_masks():
    def symbols(seed):
        return {"y": np.append(np.random.default_rng(seed).integers(1, 30, 6), [-1, 0])[None]}

    def tags(seed):
        best = tokens("logits", 9)(seed)["logits"].argmax(2)
        return MASK | {"y": np.where(np.arange(10), best, -100)}

    for before, name, sample in (
        (line, "out", symbols),
        (tokens("logits", 9), "logits", tags),
        (blob, "out", lambda seed: {"y": blob(seed)["out"][0] > 0.5}),
    ):
        lost = score(before, rolled(name, 2, 3), sample=sample, labels="y")
        assert (lost.against, lost.before) == ("labels", 1) and lost.drop > 0.2


def test_the_users_function_gets_outputs_by_name_and_by_position():
    def closeness(outputs, reference, sample):
        return sample["offset"] - relative_error(outputs[0], reference["out"])

    asked = {
        "function": closeness,
        "metric": "closeness()",
        "sample": lambda _: {"offset": np.array(5)},
    }
    lost = score(classes, changing("out", lambda x, _: x * 1.5), **asked)
    assert (lost.metric, lost.before, lost.drop) == ("closeness()", 5, pytest.approx(0.5))
    for function, message in (
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (lambda *_: None, "returned None"),
    ):
        with pytest.raises(InputError, match=message):
            score(classes, noisy("out", 0), **asked | {"function": function})


def flips(wrong, count):
    after = [(float(index >= wrong), 1) for index in range(count)]
    return paired_score("top1", ("out",), [(1, 1)] * count, after, counts=True)[0]


@pytest.mark.parametrize(("share", "count"), [(0.01, 50), (0.01, 500), (0.1, 30), (0.3, 200)])
def test_the_interval_holds_the_true_drop(share, count):
    wrong = np.random.default_rng(0).binomial(count, share, 300)
    ends = np.array([flips(flipped, count).interval() for flipped in wrong])
    assert np.mean((ends[:, 0] <= share) & (share <= ends[:, 1])) > 0.9
    assert np.mean(ends[:, 1] - ends[:, 0]) < 6 * (share / count) ** 0.5 + 4 / count


def test_no_loss_in_few_samples_does_not_exclude_one():
    needed = flips(0, 20).samples_needed(0.01)
    assert 380 < needed < 410
    assert flips(0, needed).interval()[1] <= 0.01 < flips(0, 350).interval()[1]


@given(st.text("abc", max_size=6), st.text("abc", max_size=6))
def test_the_edit_distance(first, second):
    def slowly(a, b):
        if not a or not b:
            return len(a + b)
        return min(
            slowly(a[1:], b) + 1, slowly(a, b[1:]) + 1, slowly(a[1:], b[1:]) + (a[0] != b[0])
        )

    assert edit_distance(*(np.array(list(map(ord, x))) for x in (first, second))) == slowly(
        first, second
    )


@given(st.floats(0, 1 - 1e-9))
def test_agreement_is_never_rounded_up_to_the_whole(share):
    assert float(agreement_text(share)[:-1]) < 100 and float(cosine_text(share)) < 1
    assert (agreement_text(1), agreement_text(0.29)) == ("100%", "29.0%")


def test_a_few_samples_predict_how_many_classes_change_in_many():
    few, many = (score(classes, noisy("out", 0.03), count) for count in (40, 4000))
    assert few.predicted == pytest.approx(many.drop, rel=0.5) and many.drop > 0.01


def test_a_spread_so_wide_that_nothing_could_fail_is_no_measure():
    def noise(run):
        return lambda seed: {"out": normal(1, 3, 9, 9, seed=seed + run)}

    lost = score(noise(0), noisy("out", 0.3), again=noise(100))
    assert lost.against == "" and lost.drop > 0.2


def test_a_loud_hiss_does_not_hide_that_it_is_sound():
    def hissing(seed):
        return {"out": np.concatenate([tune(seed)["out"], 4 * normal(1, 1, 3000)], 2)}

    assert score(hissing, noisy("out", 0.1), count=2).metric == "audio"


def test_a_negative_class_of_the_models_own_counts():
    def sign(seed):
        return {"out": np.array([seed % 2 * 2 - 1])}

    assert score(sign, lambda *_: sign(1)).drop == 0.5
    asked = {"sample": lambda seed: {"y": sign(seed)["out"]}, "labels": "y"}
    lone = score(lambda seed: {"prob": np.float32([[seed % 2]])}, noisy("prob", 0), **asked)
    assert (lone.before, lone.samples) == (1, 30)


def test_a_sample_whose_output_was_zero_can_still_be_wrong():
    def some(seed):
        return {"out": np.float32([[seed % 2 * 5]])}

    assert score(some, changing("out", lambda x, _: np.where(x, x, 1000))).drop > 0.5


def test_several_probabilities_are_not_judged_by_the_largest():
    def tags(seed):
        return {"probs": np.random.default_rng(seed).random((1, 5), "f")}

    assert score(tags, changing("probs", lambda x, _: 0.9 + x / 10)).drop > 0.5


def test_labels_go_to_the_output_that_they_fit_and_hide_no_other():
    def heads(seed):
        return {"first": classes(seed + 99)["out"]} | classes(seed)

    asked = {"sample": lambda seed: {"y": classes(seed)["out"].argmax(1)}, "labels": "y"}
    assert score(heads, noisy("first", 0), **asked).outputs == ("out",)
    assert score(heads, rolled("first", 1), **asked).drop == 1
    by_chance = score(
        classes, rolled("out", 1), sample=lambda seed: {"y": np.array([seed % 2])}, labels="y"
    )
    assert by_chance.drop == 1 and "Check the labels" in by_chance.doubt
    with pytest.raises(InputError, match="none of 30 labels"):
        score(lambda seed: {"out": np.array(["ab"[seed % 2]])}, lambda x, _: x, **asked)


def test_each_item_of_a_sequence_counts_and_a_missing_one_is_lost():
    def items(seed):
        return {f"s[{index}]": normal(1, 3, 3, seed=seed) for index in range(1 + bool(seed))}

    assert score(items, lambda x, _: {"s[0]": x["s[0]"]}).drop == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            lambda seed: {"prob": np.float32([[not seed]])},
            changing("prob", lambda x, _: np.where(x, x, np.nan)),
        ),
        (queries, changing("logits", lambda x, _: x[:, :7])),
        (classes, changing("out", lambda x, _: x[:0])),
    ],
)
def test_an_answer_that_cannot_be_read_is_lost(before, after):
    assert score(before, after).drop > 0.9


def test_a_scalar_output_does_not_stop_a_call_from_being_split():
    outputs = {"scores": normal(4, 5), "version": np.float32(1)}
    rows = list(split_call(Row(outputs, outputs, {}), 4, [1, 3]))
    assert [row.actual["scores"].tolist() for row in rows] == outputs["scores"][
        [1, 3], None
    ].tolist()


def test_a_decoders_cache_is_not_judged():
    def step(seed):
        return {"logits": normal(1, 10, seed=seed), "present.0.key": normal(1, 2, 5, 8, seed=seed)}

    assert score(step, noisy("present.0.key", 0.1)).drop == 0
    assert score(step, noisy("logits", 3)).drop > 0.2


@pytest.mark.parametrize("name", [name for name in METRICS if name != "accuracy"])
def test_each_metrics_file_says_what_it_measures_with_an_example(name):
    text = " ".join(sys.modules[metric_type(name).__module__].__doc__.split())
    assert "For example" in text.partition(". ")[2]


SIGNS = """
from onnxprof.bench.metrics.metric import Metric

class Signs(Metric):
    name, description = "signs", "the same signs"

    def read(self, outputs, sample):
        return outputs[self.output] > 0

    def match(self, answer, truth):
        return (answer == truth).mean(), truth.size
"""


def test_a_new_metric_takes_one_file_and_one_name(tmp_path, monkeypatch, request):
    with pytest.raises(InputError, match="--metric signs is unknown"):
        make_settings({"metric": "signs"})
    (tmp_path / "signs.py").write_text(SIGNS)
    monkeypatch.setattr(metrics, "__path__", [*metrics.__path__, str(tmp_path)])
    METRICS.append("signs")
    request.addfinalizer(METRICS.pop)
    assert not make_settings({"metric": "signs"}).has_own_metric
    flipped = changing("out", lambda x, _: -x)
    lost = score(classes, flipped, metric="signs")
    assert (lost.metric, lost.drop) == ("signs", 1)
    assert score(classes, flipped).metric == "top1"
    sentences = quality_sentences(Measurement(Case("model"), score=lost), None)
    assert '"out" with the original\'s, measured as the same signs, is 0%.' in sentences


@pytest.mark.parametrize(("error", "advised"), [(0.1, False), (3, True)])
def test_scores_that_keep_their_order_but_move_far_get_advice(error, advised):
    kept = score(classes, changing("out", lambda x, _: (1 + error) * x))
    sentences = quality_sentences(Measurement(Case("model"), output_error=error, score=kept), None)
    assert ("give --metric values" in sentences) == advised
