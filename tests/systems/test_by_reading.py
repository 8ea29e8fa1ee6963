"""Systems that no test runs on, with made-up answers from them."""

import itertools
from pathlib import Path

import pytest

from onnxprof import system
from onnxprof.results.case import Case
from onnxprof.results.settings import Settings
from onnxprof.runtime.devices import machine
from onnxprof.runtime.session_config import config_for
from onnxprof.runtime.workers.script import call_timer

MAC = {
    "hw.perflevel0.physicalcpu": "6",
    "machdep.cpu.brand_string": "Apple M2 Pro",
    "hw.optional.arm.FEAT_BF16": "1",
    "hw.optional.arm.FEAT_I8MM": "0",
}


def test_a_mac_is_named_and_uses_its_performance_cores(monkeypatch):
    for module in (system, machine):
        monkeypatch.setattr(module, "sysctl", lambda name: MAC.get(name, ""))
    monkeypatch.setattr(machine, "_read", lambda _: "")
    monkeypatch.delattr("os.sched_getaffinity", raising=False)
    mac = machine.describe_machine()
    assert (mac.cpu, mac.cores) == ("Apple M2 Pro", 6)
    assert "bf16" in mac.instruction_sets and "i8mm" not in mac.instruction_sets


@pytest.mark.parametrize(("step", "notices"), [(1, False), (0, True)])
def test_a_counter_that_rises_with_every_sleep_is_not_trusted(step, notices, monkeypatch, tmp_path):
    monkeypatch.delenv("ONNXPROF_IGNORE_LOAD")
    monkeypatch.setattr(call_timer, "TASKS", tmp_path)
    monkeypatch.setattr(call_timer, "_preemptions", itertools.count(0, step).__next__)
    monkeypatch.setattr(
        call_timer, "_counts_only_preemptions", call_timer._counts_only_preemptions.__wrapped__
    )
    assert call_timer.notices_load() is notices
    assert call_timer.timed(list, 3)["disturbed"] == ([] if notices else None)


def test_core_ml_compiles_into_the_scratch_folder_and_no_snippet_keeps_that():
    config = config_for(Case("", "coreml"), Path(), Settings(), (), "/scratch/cache")
    assert config.provider_options == {"ModelCacheDirectory": "/scratch/cache"}
    assert config.as_data()["provider_options"] == {}
