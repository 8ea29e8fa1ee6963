"""Patches InferenceSession to open tuned models instead of the originals. Copied into best.py."""

import contextlib
import functools
import os
import sys
import weakref
from pathlib import Path
from typing import Any

from onnxprof.tuner.program.swap_checks import (
    _INT8_MATMUL,
    HERE,
    check_usable,
    content_hash,
    temporary_folder,
)
from onnxprof.tuner.program.swap_providers import (
    check_plugin_displaces_nothing,
    merged_options,
    ordered_providers,
)

# Each tuned model, and the hashes of the program's other models. The end of best.py sets them.
WINNERS: Any = []
LEFT_ALONE: Any = []

_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"
_ADDING_PROVIDERS = ("add_provider", "add_provider_for_devices")
# What these methods put into a session's options is lost in a copy.
_REPEATED = ("register_custom_ops_library", *_ADDING_PROVIDERS)
# With these, a model runs on weights that are not in its file.
_OTHER_WEIGHTS = (
    "add_initializer",
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
)
_CALLING = ("run", "run_async", "run_with_ort_values", "run_with_ortvaluevector", "io_binding")
# For each SessionOptions, the calls that the program made of _REPEATED and _OTHER_WEIGHTS.
_calls: Any = weakref.WeakKeyDictionary()
_marks: Any = set()
_site = ""


def apply() -> str:
    """Make this process and its children open the tuned models instead of the originals.

    Return the temporary folder that this puts on PYTHONPATH, or "" if it made none.
    """
    if str(Path(__file__).resolve()) in getattr(sys, "_onnxprof_applied", ()):
        return ""
    site = ""
    try:
        folder = temporary_folder()
        write_site(Path(__file__).resolve(), Path(folder))
        site = folder
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.getenv("PYTHONPATH")]))
    except OSError as error:
        sys.stderr.write(f"best.py: child processes will open the originals: {error}\n")
    _start(site)
    return site


def write_site(best: Path, site: Path) -> None:
    """Write a sitecustomize.py into `site` that makes Python use the tuned models from startup."""
    source = best.read_text(encoding="utf-8")
    lines = [f"__file__ = {str(best)!r}", source[source.index("\n# Swapping the winners in.") :]]
    lines += [f"_start({str(site)!r})", "_import_hidden_sitecustomize()\n"]
    (site / "sitecustomize.py").write_text("\n".join(lines), encoding="utf-8")


def _import_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if folder != _site]
    this = sys.modules.pop("sitecustomize")
    with contextlib.suppress(ModuleNotFoundError):
        __import__("sitecustomize")
    sys.modules.setdefault("sitecustomize", this)


def _start(site: str) -> None:
    global _site
    _site = site
    vars(sys).setdefault("_onnxprof_applied", set()).add(str(Path(__file__).resolve()))
    if _SESSIONS in sys.modules:
        _install(sys.modules[_SESSIONS])
    else:
        sys.meta_path.insert(0, _RuntimeImportFinder())


class _RuntimeImportFinder:
    """An import hook that patches onnxruntime when the program itself imports it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == _SESSIONS else []
        specs = (hook.find_spec(name, path, target) for hook in later if hasattr(hook, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_install(module: Any) -> None:
                execute(module)
                if module.__name__ == _SESSIONS:
                    _install(module)

            spec.loader.exec_module = execute_and_install
        return spec


def _install(runtime: Any) -> None:
    """Patch ONNX Runtime so that opening an original model opens its tuned version instead."""
    if not hasattr(runtime.InferenceSession, "_create_inference_session"):
        sys.stderr.write("best.py: unsupported onnxruntime, so the original models are used.\n")
        return
    create = runtime.InferenceSession._create_inference_session

    def noting(name: str, method: Any) -> Any:
        def call(options: Any, *args: Any, **kwargs: Any) -> None:
            method(options, *args, **kwargs)
            _calls.setdefault(options, []).append((name, args, kwargs))

        return call

    def reopen(model: Any, options: Any, given: Any, session: Any) -> None:
        (session._model_path, session._model_bytes), session._sess_options = model, options
        create(session, **given)

    def create_winner(
        session: Any, providers: Any, provider_options: Any, disabled_optimizers: Any = None
    ) -> None:
        given = {"providers": providers, "provider_options": provider_options}
        given["disabled_optimizers"] = disabled_optimizers
        winner = next((entry for entry in WINNERS if _is_original(session, entry)), None)
        own = session._sess_options
        # set_providers opens a session again, perhaps without its winner.
        for name in ("_swapped", "_lacking"):
            vars(session).pop(name, None)
        try:
            if winner:
                _open(create, session, winner, given)
                if winner["lacks"]:
                    model = _lasting(session, winner)
                    _list_missing_outputs(
                        session, winner, functools.partial(reopen, model, own, given)
                    )
                _is_first(f"swapped-{WINNERS.index(winner)}")
                return
        except Exception as error:
            why = " ".join(str(error).split())[:500].rstrip(".")
        create(session, **given)
        if winner:
            _warn(winner, f"its tuned version cannot be used here: {why}")
        elif winner := _changed(session):
            _warn(winner, "it is not the model that was tuned. Tune it again")

    runtime.InferenceSession._create_inference_session = create_winner
    for name in _CALLING if any(winner["lacks"] for winner in WINNERS) else ():
        if method := getattr(runtime.InferenceSession, name, None):
            setattr(runtime.InferenceSession, name, _with_all_outputs(method))
    for name in (*_REPEATED, *_OTHER_WEIGHTS):
        if method := getattr(runtime.C.SessionOptions, name, None):
            setattr(runtime.C.SessionOptions, name, noting(name, method))


def _source(session: Any) -> Any:
    return os.fsdecode(session._model_path) if session._model_path else session._model_bytes


def _entry(options: Any, key: str) -> str:
    with contextlib.suppress(Exception):
        return str(options.get_session_config_entry(key))
    return ""


def _is_original(session: Any, winner: Any) -> bool:
    source = _source(session)
    if content_hash(source, winner["bytes"]) != winner["sha256"]:
        return False
    given = _entry(session._sess_options, "session.model_external_initializers_file_folder_path")
    folder = Path(given) if given or isinstance(source, bytes) else Path(source).parent
    return all(content_hash(folder / name) == known for name, known in winner["external"].items())


def _changed(session: Any) -> Any:
    """Return the `WINNERS` entry whose original model seems to have been edited, or None.

    That is so if the model in `session` has the original's path, or its input and output names, but
    a different hash.
    """
    source, sides = _source(session), (session.get_inputs(), session.get_outputs())
    path = "" if isinstance(source, bytes) else str(Path(source).absolute())
    names = [[value.name for value in side] for side in sides]
    alike = [
        entry for entry in WINNERS if names == entry["names"] or path == entry["original"] != ""
    ]
    is_winner = any(entry["file"] and path == str(HERE / entry["file"]) for entry in WINNERS)
    return alike[0] if alike and not is_winner and content_hash(source) not in LEFT_ALONE else None


def _open(create: Any, session: Any, winner: Any, given: Any) -> None:
    """Open the tuned model in `session`, without modifying the program's own options or path."""
    ort = sys.modules["onnxruntime"]
    check_usable(winner["hashes"], winner["needs_wide_sums"])
    model, own = (session._model_path, session._model_bytes), session._sess_options
    options = _copied(ort, own)
    given = {**given, **_tuned(ort, own, options, winner, given)}
    try:
        if winner["file"]:
            session._model_path, session._model_bytes = str(HERE / winner["file"]), None
        session._sess_options = options
        create(session, **given)
        provider = next(ep for ep in session.get_providers() if ep != "AzureExecutionProvider")
        if provider != winner["provider"]["name"]:
            raise RuntimeError(f"it was tuned for {winner['provider']['name']}, not {provider}")
        # This tells `onnxprof run` what really runs.
        session._swapped = (winner["file"] and session._model_path, options)
    except Exception:
        session._sess_options = own
        raise
    finally:
        session._model_path, session._model_bytes = model


def _tuned(ort: Any, own: Any, options: Any, winner: Any, given: Any) -> Any:
    """Apply the tuned settings to `options`, a copy of the program's SessionOptions `own`.

    Return the other arguments for creating the session, such as its providers.
    """
    name = winner["provider"]["name"]
    normalised = sys.modules[_SESSIONS].check_and_normalize_provider_args(
        given["providers"], given["provider_options"], ort.get_available_providers()
    )
    listed = {provider: normalised[1][index] for index, provider in enumerate(normalised[0])}
    # The runtime ignores the providers in a session's options if it is also given a list.
    added = {} if listed else _added_providers(own)
    asked = listed or {provider: settings for provider, (_, _, settings) in added.items()}
    providers = dict(ordered_providers(asked, winner["provider"]))
    tuned = winner["tune"](ort, options)
    if name in providers:
        providers[name] = merged_options(providers[name], tuned["provider_options"])
    if "devices" in tuned and name not in added:
        check_plugin_displaces_nothing(ort, listed, name)
        added[name] = "add_provider_for_devices", tuned["devices"], {}
    arguments = {"disabled_optimizers": None} if winner["sets_disabled_optimizers"] else {}
    if added.keys().isdisjoint([name, *list(providers)[:1]]):
        entries = [entry for entry in providers.items() if entry[0] not in added]
        return {**arguments, "providers": entries or None, "provider_options": None}
    for provider in filter(added.__contains__, providers):
        method, first_argument, _ = added[provider]
        getattr(options, method)(first_argument, providers[provider])
    return {**arguments, "providers": None, "provider_options": None}


def _added_providers(own: Any) -> Any:
    """Return the providers that were added to the SessionOptions `own`, with how each was added.

    Each provider's name maps to (method name, first argument, provider options).
    """
    added = {}
    for method, args, _ in [] if own is None else _calls.get(own, []):
        if method in _ADDING_PROVIDERS:
            name = args[0] if isinstance(args[0], str) else args[0][0].ep_name
            added[name] = method, args[0], dict(args[1])
    if not added and getattr(own, "has_providers", bool)():
        raise RuntimeError("the program chose its provider before it called best.apply()")
    return added


def _lasting(session: Any, winner: Any) -> Any:
    """Return (path, bytes) to reopen the original model after a chdir or a temp file cleanup."""
    if isinstance(source := _source(session), bytes):
        return None, source
    if winner["original"] or winner["external"]:
        return str(Path(source).absolute()), None
    return None, Path(source).read_bytes()


def _list_missing_outputs(session: Any, winner: Any, open_original: Any) -> None:
    """Make `session.get_outputs()` also list the unused outputs that tuning removed."""
    import types

    outputs = list(session._outputs_meta)
    for place, name, kind, shape in winner["lacks"]:
        outputs.insert(place, types.SimpleNamespace(name=name, type=kind, shape=shape))
    session._outputs_meta = outputs
    session._lacking = winner, open_original


def _with_all_outputs(method: Any) -> Any:
    """Wrap a session method to fall back to the original model if it may need a removed output."""

    @functools.wraps(method)
    def call(session: Any, *args: Any, **kwargs: Any) -> Any:
        if lacking := getattr(session, "_lacking", None):
            winner, open_original = lacking
            names: Any = args[0] if args else kwargs.get("output_names")
            is_run = method.__name__ == "run" and isinstance(names, (list, tuple)) and names
            if not is_run or any(output[1] in names for output in winner["lacks"]):
                open_original(session)
                session._lacking = None
                _warn(winner, "the program now asks for an output that its tuned version lacks")
        return method(session, *args, **kwargs)

    return call


def _copied(ort: Any, own: Any) -> Any:
    """Return a copy of the SessionOptions `own`, or default options if `own` is None."""
    if own is None:
        return ort.SessionOptions()
    calls = _calls.get(own, [])
    if own.optimized_model_filepath or _entry(own, "ep.context_enable") == "1":
        raise RuntimeError("the program saves the model that it opens")
    if any(name in _OTHER_WEIGHTS for name, _, _ in calls):
        raise RuntimeError("the program gives it other weights")
    # The only way to copy SessionOptions is to give them to a session.
    options = ort.capi._pybind_state.InferenceSession(
        own, _INT8_MATMUL, False, False
    ).session_options
    for name, args, kwargs in calls:
        if name not in _ADDING_PROVIDERS:
            getattr(options, name)(*args, **kwargs)
    return options


def _is_first(name: str) -> bool:
    """Return True only on the first call with `name`, across all of the program's processes."""
    first = name not in _marks
    _marks.add(name)
    if first and _site:
        try:
            Path(_site, name).touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
    return first


def _warn(winner: Any, why: str) -> None:
    if _is_first(f"warned-{WINNERS.index(winner)}"):
        sys.stderr.write(f"best.py: warning: {winner['name']} runs as it is, since {why}.\n")
