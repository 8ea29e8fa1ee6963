"""Settings of the session that matter for some models. Only trying them tells for which."""

from onnxprof.fixes.fix import Fix, Scene, Seen


def _always(_: Scene) -> Seen:
    return Seen([], anyway=True)


def _on_cpu(scene: Scene) -> Seen:
    return Seen([], anyway=scene.on_cpu)


def _with_a_pool(scene: Scene) -> Seen:
    return Seen([], anyway=scene.on_cpu and (scene.measurement.case.threads or 1) > 1)


FIXES = [
    Fix("denormals_as_zero", _on_cpu, options={"session.set_denormal_as_zero": "1"}),
    Fix("no_memory_pattern", _always, options={"enable_mem_pattern": "0"}),
    Fix("no_arena", _on_cpu, options={"enable_cpu_mem_arena": "0"}),
    Fix("no_spinning", _with_a_pool, options={"session.intra_op.allow_spinning": "0"}),
]
