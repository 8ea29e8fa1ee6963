import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnxprof.errors import InputError
from onnxprof.report.charts.canvas import ROW_CHARACTERS, fitted, new_chart
from tests.report import built
from tests.running import recorded, timed


@given(st.integers(0, 20), st.integers(0, 200))
def test_long_names_keep_what_tells_them_apart(before, after):
    for head, tail in ((before, after), (after, before)):
        names = [f"{'a' * head}{index}{'z' * tail}" for index in range(3)]
        labels = fitted(names, 2 * ROW_CHARACTERS, lines=2)
        assert len(set(labels)) == 3
        assert all(len(line) <= ROW_CHARACTERS for label in labels for line in label.split("\n"))


@pytest.mark.parametrize("name", ["conv{}", "/encoder/layer.{}/intermediate/dense/MatMul"])
def test_row_labels_are_whole_inside_the_chart_and_apart(name):
    names = [name.format(index) for index in range(6)]
    chart, axes = new_chart("title", "ms", rows=names)
    chart.draw_without_rendering()
    labels = axes.get_yticklabels()
    assert [label.get_text().replace("\n", "") for label in labels] == names
    boxes = [label.get_window_extent() for label in labels]
    assert all(box.x0 >= 0 and box.count_overlaps(boxes) == 1 for box in boxes)


def test_a_plot_takes_the_first_case_with_data_and_says_what_is_missing():
    result = recorded(timed([1.0]), built.with_layers("abc", batch=2))
    assert (
        len(result.plot.layers().marks)
        == len(result.plot.layers(result.cases["case"][1]).marks)
        == 3
    )
    with pytest.raises(InputError, match="There are no kernel times"):
        result.plot.layers(0)
    with pytest.raises(InputError, match="There is no case 2"):
        result.plot.layers(2)
    with pytest.raises(InputError, match="There are no generated tokens"):
        result.plot.steps()
