"""The flame graph of a program: from its functions, through each model, down to the layers."""

from dataclasses import replace

from onnxprof.bench.number_format import duration, percent
from onnxprof.profiler.program.tables import functions_of
from onnxprof.profiler.tables import Tables
from onnxprof.report.icicle import MIN_SHARE, IcicleBox, icicle
from onnxprof.results.program import STANDARD, Function
from onnxprof.results.recording import RunRecording
from onnxprof.runtime.recorder.stack_sampler import CALL, LOAD


def flame_graph(tables: Tables) -> IcicleBox | None:
    """Return the root box of a program's flame graph, or None if no stacks were sampled."""
    recording = tables.recording
    if not isinstance(recording, RunRecording) or not (program := recording.program).stacks:
        return None
    parts: dict[tuple[Function, ...], IcicleBox] = {(): IcicleBox("the program", "")}
    replays = {stats.model: stats.replay for stats in program.sessions}
    models: dict[tuple[Function, ...], int | None] = {}
    for stack in program.stacks:
        # The standard library only gets a box where the time is spent in it.
        *callers, last = functions_of(program, stack) or [Function("(others)", "", 0, "")]
        path = [caller for caller in callers if caller.package != STANDARD] + [last]
        if stack.work in (CALL, LOAD):
            name = "loading a model" if stack.work == LOAD else stack.name or "the runtime"
            path.append(Function(name, "", 0, ""))
            models[tuple(path)] = replays.get(stack.name)
        for depth in range(len(path) + 1):
            if (key := tuple(path[:depth])) not in parts:
                place = f"{key[-1].file}:{key[-1].line}" if key[-1].file else ""
                parts[key] = IcicleBox(key[-1].name, "", text=place)
                parts[key[:-1]].parts.append(parts[key])
            parts[key].time_ms += stack.ms
    layers = {index: icicle(tables, index) for index in set(models.values()) if index is not None}
    for key, index in models.items():
        if index is not None and (kernels := layers[index]):
            parts[key].parts = _scaled(kernels, parts[key].time_ms / kernels.time_ms, index).parts
    return _prepared(parts[()], parts[()].time_ms)


def _scaled(part: IcicleBox, scale: float, case: int) -> IcicleBox:
    parts = [_scaled(child, scale, case) for child in part.parts]
    return replace(part, time_ms=part.time_ms * scale, parts=parts, text="", case=case)


def _prepared(part: IcicleBox, total_ms: float) -> IcicleBox:
    """Make a tree ready to draw: sort it, drop the boxes that are too thin, and add tooltips."""
    place = f" ({part.text})" if part.text else ""
    part.share, share = "", percent(part.time_ms / total_ms)
    part.text = f"{part.name}{place}: {duration(part.time_ms)}, {share} of the stack samples"
    part.is_link = part.case is not None
    if part.case is None:
        part.parts.sort(key=lambda child: -child.time_ms)
    wide = (child for child in part.parts if child.time_ms >= MIN_SHARE * total_ms)
    part.parts = [_prepared(child, total_ms) for child in wide]
    return part
