"""The settings under which a program ran a model."""

import os
import shlex
import sys
from pathlib import Path

import psutil
from msgspec.structs import replace

from onnxprof.measure.providers import CPU, NOT_A_DEVICE, is_cpu, short_name
from onnxprof.program.reading import Setup
from onnxprof.results.case import LEVELS
from onnxprof.results.settings import KEYED, Settings, flag_of

# These make a session write files, which a replay must not do to the program's.
_WRITING = ("enable_profiling", "session.optimized_model", "ep.context_", "session.save_")


def first_device(providers: list[str]) -> str:
    return next((short_name(name) for name in providers if name != NOT_A_DEVICE), "")


def own_settings(setup: Setup) -> Settings:
    description = setup.description
    options = description.options | description.entries
    provider = first_device(description.providers) or CPU.name
    # Left to itself, the runtime takes every physical core, whatever this process may use.
    threads = int(options.pop("intra_op_num_threads", 0)) or psutil.cpu_count(logical=False) or 1
    level = options.get("graph_optimization_level", LEVELS["all"])
    opt = [name for name, spelling in LEVELS.items() if spelling == level]
    dropped = (*_WRITING, *["graph_optimization_level"] * len(opt))
    given = {short_name(name): own for name, own in description.provider_options.items()}
    return Settings(
        provider=(provider,),
        threads=(threads,),
        opt=tuple(opt),
        session_option={key: text for key, text in options.items() if not key.startswith(dropped)},
        provider_option={} if is_cpu(provider) else given.get(provider, {}),
        env={key: text for key, text in setup.env.items() if os.environ.get(key) != text},
        custom_ops=tuple(description.custom_ops),
        python=() if Path(setup.python).parent == Path(sys.executable).parent else (setup.python,),
    )


def overridden(own: Settings, asked: Settings) -> Settings:
    """The program's settings, but for those that the user gave."""
    changes = {
        name: getattr(own, name) | value if name in KEYED else value
        for name in Settings.__struct_fields__
        if (value := getattr(asked, name)) != getattr(Settings(), name)
    }
    return replace(own, **changes)


def tune_flags(own: Settings) -> str:
    """What `tune` needs to open the model as the program did. It searches the rest itself."""
    words = [] if all(map(is_cpu, own.provider)) else ["--provider", *own.provider]
    for name in ("provider_option", "custom_ops", "python"):
        value = getattr(own, name)
        values = [f"{k}={v}" for k, v in value.items()] if name in KEYED else value
        words += [flag_of(name), *values] if values else []
    return shlex.join(words)
