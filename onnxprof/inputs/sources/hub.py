"""Downloads hf://OWNER/NAME[@REVISION][/FILE] from Hugging Face, into its usual cache."""

import contextlib
import functools
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from onnxprof.errors import InputError, choices
from onnxprof.extras import require_extra
from onnxprof.graph.file import external_sizes, read_model
from onnxprof.inputs.sources.file_names import CONFIG_FILES, related_names

PREFIX = "hf://"
# A repository often holds the same model in many precisions, and for many processors.
_VARIANT = re.compile(r"[_.-](u?int\d|q\d\w*|qu?int\d\w*|bnb\d|b?fp?16|quant\w*|O\d)\.onnx$")


def is_hub(model: object) -> bool:
    return isinstance(model, str) and model.lower().startswith(PREFIX)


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
        if not any(name.lower().endswith(".onnx") for name in cached):
            raise
        return sorted(cached)


def hub_files(address: str) -> list[str]:
    """Return the address of each model under a hub address, leaving out quantized copies."""
    repository, revision, inside = _parts(address)
    if inside.lower().endswith(".onnx"):
        return [address]
    with _hub_request(address):
        models = [name for name in _listed(repository, revision) if name.lower().endswith(".onnx")]
    if not models:
        raise InputError(f"{address} has no .onnx file. Export it, or name an ONNX repository.")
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
