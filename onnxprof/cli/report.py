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
    from onnxprof.api.result import wrap
    from onnxprof.cli.finishing import check, present
    from onnxprof.results.folder import folder_for
    from onnxprof.results.storage import PROFILE_FILE, encode
    from onnxprof.workflow.imports import open_any

    check(output)
    folder = folder_for(
        path.stem, output.out, resume=path if output.out and path.is_dir() else None
    )
    recording = open_any(path, model)
    if not folder.continued:
        folder.write(PROFILE_FILE, encode(recording))
    kept = sorted(path.glob("best.onnx*")) if path.is_dir() and not folder.continued else []
    present(wrap(recording, files=kept), folder, output, model)
    return 0
