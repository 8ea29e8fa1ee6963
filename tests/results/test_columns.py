from onnxprof.results.case import AXES, Case
from onnxprof.results.settings import Settings
from onnxprof.results.sweeps import series


def test_every_axis_is_a_field_of_cases_and_of_settings():
    assert {axis.name for axis in AXES} <= {*Case.__struct_fields__} & {*Settings.__struct_fields__}


def test_a_series_is_found_by_values_and_may_start_at_zero():
    cases = [Case("m", dims=(("past", size),)) for size in (8, 0)]
    assert series(dict(enumerate(cases)), "dim past") == [[1, 0]]
