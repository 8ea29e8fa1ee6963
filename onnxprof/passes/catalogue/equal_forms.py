"""A rule for each equal form. Only an experiment can tell the layers that a form makes faster."""

from functools import partial

from onnxprof.errors import NothingToFix
from onnxprof.graph.graph import Node
from onnxprof.passes.base import Match, ModelContext, Rule, Safety
from onnxprof.passes.editor import Editor
from onnxprof.passes.layer_rewrites import FORMS
from onnxprof.passes.layer_rewrites.layer import Form
from onnxprof.passes.writer import LEAST_OPSET


def check(form: Form, context: ModelContext) -> Match:
    usable = context.on_cpu and context.opset >= LEAST_OPSET and not context.generation
    return Match(form.layers(context.graph) if usable else [])


def fix(form: Form, editor: Editor, nodes: list[Node]) -> None:
    if not form.apply(editor, nodes, editor.observe(form.needs(editor.graph, nodes))):
        raise NothingToFix(f"no layer can be written {form.words}")


RULES = [
    Rule(
        form.key,
        partial(check, form),
        "There is a faster form for {detail}, in {layers}",
        "That form gives the same outputs." if form.exact else "That rounds its outputs.",
        Safety.EXACT if form.exact else Safety.LOSSY,
        partial(fix, form),
        experiment=f"written {form.words}",
        lifted=True,
        needs_experiment=not form.saves_work,
    )
    for form in FORMS.values()
]
