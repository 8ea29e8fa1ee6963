"""Downloads hf://OWNER/NAME[@REVISION][/FILE] from Hugging Face, into its usual cache."""

import contextlib
import functools
import os
import posixpath
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from onnxprof.errors import InputError, choices
from onnxprof.extras import require_extra
from onnxprof.graph.file import external_sizes, read_model
from onnxprof.inputs.sources.file_names import CONFIG_FILES, read_configs, related_names

PREFIX, CONFIG = "hf://", "config.json"
# The first of these that a repository has are its weights. Both libraries read a .bin file with
# `weights_only`, under which it cannot run code.
_WEIGHTS = (
    r"model\.safetensors",
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?",
)
# A repository often holds the same model in many precisions, and for many processors.
_VARIANT = re.compile(r"[_.-](u?int\d|q\d\w*|qu?int\d\w*|bnb\d|b?fp?16|quant\w*|O\d)\.onnx$")


def is_hub(model: object) -> bool:
    return isinstance(model, str) and model.lower().startswith(PREFIX)


def is_repository(model: object) -> bool:
    """Return whether a model is a hub address without an ONNX file, once `hub_files` has had it."""
    return is_hub(model) and not str(model).lower().endswith(".onnx")


def repository_name(address: str) -> str:
    return _parts(address)[0].partition("/")[2]


def _parts(address: str) -> tuple[str, str | None, str]:
    """Split a hub address into its repository, its revision if it has one, and the path inside."""
    # The revision of a pull request is the only one that has slashes as it is written.
    text = re.sub(r"@refs/(pr|convert)/", r"@refs%2F\1%2F", address[len(PREFIX) :])
    parts = text.strip("/").split("/")
    if len(parts) < 2 or {"", ".", ".."} & set(parts):
        raise InputError(f"{address} is not a hub address. Give hf://OWNER/NAME, or add /FILE.")
    require_extra("hub", f"Downloading {address}")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    return repository, unquote(revision) or None, "/".join(parts[2:])


def _address(repository: str, revision: str | None, file: str) -> str:
    at = f"@{revision.replace('/', '%2F')}" if revision else ""
    return f"{PREFIX}{repository}{at}/{file}"


@contextlib.contextmanager
def _hub_request(address: str) -> Iterator[None]:
    """Hide the hub client's progress bars, and turn its errors into an `InputError`."""
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    # Where this variable is set, the client warns of any attempt to overrule it.
    hides = not are_progress_bars_disabled() and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ
    if hides:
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
    finally:
        if hides:
            enable_progress_bars()


def _listed(repository: str, revision: str | None) -> list[str]:
    """List a repository's files, or only the cached ones if the hub cannot be reached."""
    from huggingface_hub import constants, list_repo_files, scan_cache_dir

    try:
        return list_repo_files(repository, revision=revision)
    except Exception:
        wanted, cached = revision or "main", []
        with contextlib.suppress(Exception):
            cached = [
                file.file_path.relative_to(snapshot.snapshot_path).as_posix()
                for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos
                for snapshot in repo.revisions
                if repo.repo_id == repository and wanted in (snapshot.commit_hash, *snapshot.refs)
                for file in snapshot.files
            ]
        if CONFIG not in cached and not any(name.lower().endswith(".onnx") for name in cached):
            raise
        return sorted(cached)


def hub_files(address: str) -> list[str]:
    """Return the address of each model under a hub address, leaving out quantized copies.

    A repository that has a PyTorch model and no ONNX file stands for itself.
    """
    repository, revision, inside = _parts(address)
    if inside.lower().endswith(".onnx"):
        return [address]
    with _hub_request(address):
        files = _listed(repository, revision)
    if not (models := [name for name in files if name.lower().endswith(".onnx")]):
        if inside or CONFIG not in files:
            raise InputError(
                f"{address} has no .onnx file, and is not the top of a timm or transformers "
                "repository. Export the model yourself, or name another repository."
            )
        return [address]
    if not (within := [name for name in models if name.startswith(inside and f"{inside}/")]):
        raise InputError(f"{repository} has no model at {inside}. {choices(inside, models)}")
    plain = [name for name in within if _VARIANT.sub(".onnx", name) not in {*within} - {name}]
    return [_address(repository, revision, name) for name in plain]


def download(address: str, whole: bool = False) -> Path:
    """Download a model with its weights and config files.

    With `whole`, also download the models that go with a decoder, such as its encoder.
    """
    repository, revision, file = _parts(address)
    from huggingface_hub import hf_hub_download

    folder = posixpath.dirname(file)
    fetch = functools.partial(hf_hub_download, repository, revision=revision)
    with _hub_request(address):
        path = Path(fetch(file))
        for location in external_sizes(read_model(path), path):
            fetch(posixpath.normpath(posixpath.join(folder, location)))
    for names in related_names(path.name).values() if whole else ():
        for name in names:
            with contextlib.suppress(InputError):
                download(_address(repository, revision, posixpath.join(folder, name)))
                break
    beside = {folder, posixpath.dirname(folder)}
    for name in [f"{file}.json", *(posixpath.join(f, n) for f in beside for n in CONFIG_FILES)]:
        # Most repositories have only some of them.
        with contextlib.suppress(InputError), _hub_request(address):
            fetch(name)
    return path


def download_weights(address: str) -> tuple[Literal["timm", "transformers"], Path]:
    """Download a PyTorch model's weights and config files, and never its code.

    Return the library that can build the model, and the folder that holds the files.
    """
    repository, revision, _ = _parts(address)
    from huggingface_hub import hf_hub_download

    fetch = functools.partial(hf_hub_download, repository, revision=revision)
    with _hub_request(address):
        files, folder = _listed(repository, revision), Path(fetch(CONFIG)).parent
        library = _library(address, read_configs(folder / "model.onnx"))
        matches = ([name for name in files if re.fullmatch(regex, name)] for regex in _WEIGHTS)
        if not (weights := next(filter(None, matches), None)):
            raise InputError(f"{address} has neither an .onnx file nor PyTorch weights.")
        for name in [*weights, *(name for name in CONFIG_FILES if name in files)]:
            fetch(name)
    return library, folder


def _library(address: str, config: dict[str, object]) -> Literal["timm", "transformers"]:
    """Return the library that a repository's config is for. Refuse one that needs its own code."""
    yourself = "Export it yourself and pass the .onnx file."
    purpose = f"{address} has no ONNX file, and exporting it"
    if "architecture" in config and "architectures" not in config:
        require_extra("timm", purpose)
        return "timm"
    if "model_type" not in config:
        raise InputError(
            f"{address} has no .onnx file, and is not for timm or transformers. {yourself}"
        )
    require_extra("transformers", purpose)
    if "quantization_config" in config:
        raise InputError(f"{address} is quantized for PyTorch. Name the original's repository.")
    spec = find_spec("transformers")
    package = Path(spec.origin).with_name("models") if spec and spec.origin else Path()
    is_built_in = (package / str(config["model_type"]).replace("-", "_")).is_dir()
    if "auto_map" in config and not is_built_in:
        raise InputError(f"{address} needs its own code, which onnxprof never runs. {yourself}")
    return "transformers"
