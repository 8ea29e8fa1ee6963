"""Makes the plan for a case with fixes: it cures copies of the model, and checks their outputs."""

import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from onnxprof.errors import InputError
from onnxprof.fixes import curing
from onnxprof.fixes.catalogue import FIXES
from onnxprof.fixes.fix import Fix, Safety, Scene
from onnxprof.measure.children import call_in_child
from onnxprof.measure.plan import Plan
from onnxprof.measure.process import WorkerError
from onnxprof.measure.recipe import Loop
from onnxprof.model.model import Model, open_model, whereabouts
from onnxprof.prepare.planner import Planner
from onnxprof.prepare.room import why_no_conversion
from onnxprof.prepare.wiring import can_share
from onnxprof.results.recording import Measurement


def in_order(fixes: Iterable[Fix]) -> list[Fix]:
    return sorted(fixes, key=lambda fix: list(FIXES).index(fix.key))


class Fixer:
    def __init__(self, planner: Planner, measurement: Measurement, loop: Loop | None) -> None:
        """`measurement` has the kernels of the model as the user gave it."""
        self._planner, self._host, self.measurement = planner, planner.host, measurement
        self._loop = loop
        self._cured: dict[tuple[Path, str, frozenset[str]], Model] = {}

    def scene(self, model: Model) -> Scene:
        return Scene(model, self.measurement, self._host.machine, self._loop)

    def plan(self, plain: Plan, fixes: Sequence[Fix]) -> Plan:
        """If a cure fails, the plan cannot run, and says why."""
        if not (fixes := in_order(fixes)):
            return plain
        case = structs.replace(
            plain.case,
            fixes=tuple(fix.name for fix in fixes),
            options=tuple(item for fix in fixes for item in fix.options.items()),
        )
        plan = plain.knowing(structs.replace(plain.measurement, case=case, output_error=None))
        if not plan.measurement.may_run:
            return plan
        try:
            model = self.model(plain, fixes)
        except (WorkerError, InputError) as error:
            return plan.knowing(plan.measurement.failed(str(error)))
        lowered = next((fix.lowers_to for fix in fixes if fix.lowers_to), model.precision)
        measurement = structs.replace(
            plan.measurement, case=structs.replace(case, precision=lowered)
        )
        plan = replace(plan, measurement=measurement, source=model, runs=model)
        if plan.loop and (plan.loop.wiring["shared"] or any(fix.shares_cache for fix in fixes)):
            plan = replace(plan, loop=plan.loop.sharing(can_share(model)))
        if any(fix.safety is Safety.UNSAFE for fix in fixes):
            return plan
        return self._planner.checked(plan, any(fix.calibrates for fix in fixes))

    def model(self, plain: Plan, fixes: Sequence[Fix]) -> Model:
        model = plain.runs
        for fix in (fix for fix in in_order(fixes) if fix.cure):
            if (key := (model.path, fix.key, fix.spared)) not in self._cured:
                self._cured[key] = self._cure(plain, model, fix)
            model = self._cured[key]
        return model

    def _cure(self, plain: Plan, model: Model, fix: Fix) -> Model:
        # An earlier fix can have left this one nothing to do.
        if not fix.see(self.scene(model)):
            return model
        if reason := why_no_conversion(model, fix.key in ("int8_static", "int8_dynamic")):
            raise InputError(reason)
        self._host.context.progress(f"Applying {fix.name}", None)
        folder, _ = self._in_child("cure", plain, model, fix)
        return open_model(folder / curing.CURED, model.name, folder)

    def layer_errors(self, plain: Plan, model: Model, fix: Fix, seconds: float) -> dict[str, float]:
        """The output error that each layer causes by itself, on the samples for calibrating."""
        self._host.context.progress(f"Finding the layers in which {fix.key} errs", None)
        folder, layers = self._in_child("find_errors", plain, model, fix, seconds=seconds)
        return dict(zip(layers, json.loads((folder / curing.ERRORS).read_text()), strict=True))

    def _in_child(
        self, function: str, plain: Plan, model: Model, fix: Fix, **more: Any
    ) -> tuple[Path, list[str]]:
        scene, settings = self.scene(model), self._host.settings
        nodes = [node for node in fix.see(scene).nodes if node.name not in fix.spared]
        samples = self._planner.calibration(plain) if fix.calibrates else []
        folder, layers = (
            Path(tempfile.mkdtemp(dir=self._host.context.scratch)),
            [n.name for n in nodes],
        )
        bench = {
            "folder": str(folder),
            "instruction_sets": scene.machine.instruction_sets,
            "samples": list(map(str, samples)),
            "types": {x: scene.types[x] for n in nodes for x in n.inputs if x in scene.types},
            "spared": sorted(fix.spared),
            "int8_recipe": settings.int8_recipe,
            "on_cpu": scene.on_cpu,
        }
        job = {"key": fix.key, "source": whereabouts(model), "layers": layers, "bench": bench}
        timeout_s = settings.timeout * max(len(samples), 1)
        call_in_child(f"{curing.__name__}:{function}", job | more, timeout_s=timeout_s)
        return folder, layers
