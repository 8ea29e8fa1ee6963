"""What each kind of result has to say."""

from onnxprof.analysis.caveats import caveats
from onnxprof.analysis.tables import Tables
from onnxprof.report.kinds import compare as comparison
from onnxprof.report.kinds import ops as operators
from onnxprof.report.kinds import profile
from onnxprof.report.kinds import tune as tuning
from onnxprof.report.summary import Summary, conditions, problems
from onnxprof.text import some

_DESCRIBE = {
    "profile": profile.describe,
    "compare": comparison.describe,
    "tune": tuning.describe,
    "ops": operators.describe,
}


def summarise(tables: Tables) -> Summary:
    title = some((source.name for source in tables.recording.sources), 4)
    summary = Summary(title, conditions(tables), problems=problems(tables), notes=caveats(tables))
    _DESCRIBE[tables.recording.kind](summary, tables)
    return summary
