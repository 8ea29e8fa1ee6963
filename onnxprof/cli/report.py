"""`onnxprof report FILE_OR_DIR`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from onnxprof.cli.options import INPUTS, Output, one


def report(
    path: Annotated[Path, Parameter(help="A result folder, a profile.json, a trace or a log.")],
    /,
    *,
    model: Annotated[
        Path | None, one(INPUTS, "The ONNX file, to name a trace's layers or to annotate.")
    ] = None,
    output: Output = Output(),
) -> int:
    """Show a saved result, an ONNX Runtime trace or a Caffe2 log."""
    from onnxprof.cli.output import check, present
    from onnxprof.profiler.importers.files import open_any
    from onnxprof.report.folder import folder_with, saved_files
    from onnxprof.report.view import view_of

    check(output)
    recording = open_any(path, model)
    view = view_of(recording, saved_files(recording, path))
    present(view, folder_with(recording, output.out, path.stem), output, model)
    return 0
