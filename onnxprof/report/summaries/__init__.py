"""What each kind of result has to say."""

from onnxprof.analysis.caveats import caveats
from onnxprof.analysis.tables import Tables
from onnxprof.report.summaries import comparison, operators, profile, tuning
from onnxprof.report.summaries.parts import Summary, conditions, problems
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
