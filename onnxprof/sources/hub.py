"""Downloads hf://OWNER/NAME[/FILE] from the Hugging Face hub, into the hub's usual cache."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from onnxprof.errors import InputError, choices
from onnxprof.model.file import external_sizes, read_model
from onnxprof.sources.decoders import related_names
from onnxprof.sources.naming import CONFIG_FILES

PREFIX = "hf://"
# A repository often holds the same model in many precisions, and for many processors.
_VARIANT = re.compile(r"[_.-](u?int\d|q\d\w*|qu?int\d\w*|bnb\d|b?fp?16|quant\w*|O\d)\.onnx$")


def is_hub(model: object) -> bool:
    return isinstance(model, str) and model.lower().startswith(PREFIX)


def _parts(address: str) -> tuple[str, str]:
    parts = address[len(PREFIX) :].strip("/").split("/")
    if len(parts) < 2 or {"", ".", ".."} & set(parts):
        raise InputError(f"{address} is not a hub address. Give hf://OWNER/NAME, or add /FILE.")
    return "/".join(parts[:2]), "/".join(parts[2:])


@contextlib.contextmanager
def _asking(address: str) -> Iterator[None]:
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = next((line for line in str(error).splitlines() if line), type(error).__name__)
        raise InputError(
            f"Cannot get {address} from the hub. Check the name and the connection, and for a "
            f"private model run hf auth login. The hub's client says: {cause}"
        ) from error


def hub_files(address: str) -> list[str]:
    """An address for each model under this one. Quantised copies of another are left out."""
    repository, inside = _parts(address)
    if inside.lower().endswith(".onnx"):
        return [address]
    from huggingface_hub import list_repo_files

    with _asking(address):
        models = [name for name in list_repo_files(repository) if name.lower().endswith(".onnx")]
    if not models:
        raise InputError(f"{address} has no .onnx file. Export it, or name an ONNX repository.")
    if not (found := [name for name in models if name.startswith(inside and f"{inside}/")]):
        raise InputError(f"{repository} has no model at {inside}. {choices(inside, models)}")
    plain = [name for name in found if _VARIANT.sub(".onnx", name) not in {*found} - {name}]
    return [f"{PREFIX}{repository}/{name}" for name in plain]


def download(address: str, whole: bool = False) -> Path:
    """The model's file, with its data and configs. A `whole` decoder also gets its encoder."""
    from huggingface_hub import hf_hub_download

    repository, file = _parts(address)
    folder = posixpath.dirname(file)
    with _asking(address):
        path = Path(hf_hub_download(repository, file))
        for location in external_sizes(read_model(path), path):
            hf_hub_download(repository, posixpath.normpath(posixpath.join(folder, location)))
    for names in related_names(path.name).values() if whole else ():
        for name in names:
            with contextlib.suppress(InputError):
                download(f"{PREFIX}{repository}/{posixpath.join(folder, name)}")
                break
    beside = {folder, posixpath.dirname(folder)}
    for name in [f"{file}.json", *(posixpath.join(f, n) for f in beside for n in CONFIG_FILES)]:
        # Most repositories have only some of them.
        with contextlib.suppress(InputError), _asking(address):
            hf_hub_download(repository, name)
    return path
