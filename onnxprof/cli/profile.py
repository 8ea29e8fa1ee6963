"""`onnxprof MODEL...`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from onnxprof.cli.options import Measuring, Output, one

MANY = Group("Many models and machines", sort_key=9)


def profile(
    *models: Annotated[
        str, Parameter(help="torchvision names, .onnx files, folders, hf://OWNER/NAME[/FILE].")
    ],
    measuring: Measuring = Measuring(),
    output: Output = Output(),
    cluster: Annotated[str | None, one(MANY, "A Dask scheduler's address to measure on.")] = None,
    each_host: Annotated[bool, one(MANY, "Run every model on every host.")] = False,
    resume: Annotated[Path | None, one(MANY, "Measure what this result folder lacks.")] = None,
) -> int:
    """Measure how fast a model is, and where its time goes.

    Example: onnxprof resnet18 --batch 1 2 8 16
    """
    settings = measuring.settings()
    from onnxprof.cli.output import perform, quality_status
    from onnxprof.commands import profile as command

    view, status = perform(
        lambda run: command.profile(run, models, settings, None, cluster, each_host, resume), output
    )
    return quality_status(view, status)
