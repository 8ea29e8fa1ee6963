"""The settings under which a program ran a model."""

import os

import psutil
from msgspec.structs import replace

from onnxprof.results.case import LEVELS
from onnxprof.results.settings import KEYED, Settings
from onnxprof.runtime.devices.providers import is_cpu, short_name
from onnxprof.runtime.session_config import SessionConfig

# These make a session write files, which a replay must not do to the program's.
_WRITING = ("enable_profiling", "session.optimized_model", "ep.context_", "session.save_")


def program_settings(config: SessionConfig, python: str) -> Settings:
    """The settings that open a session as the program did. `python` is empty for onnxprof's."""
    options, provider = dict(config.session_options), short_name(config.provider.name)
    # Left to itself, the runtime takes every physical core, whatever this process may use.
    threads = int(options.pop("intra_op_num_threads", 0)) or psutil.cpu_count(logical=False) or 1
    level = options.get("graph_optimization_level", LEVELS["all"])
    opt = [name for name, spelling in LEVELS.items() if spelling == level]
    dropped = (*_WRITING, *["graph_optimization_level"] * len(opt))
    return Settings(
        provider=(provider,),
        threads=(threads,),
        opt=tuple(opt),
        session_option={key: text for key, text in options.items() if not key.startswith(dropped)},
        provider_option={} if is_cpu(provider) else dict(config.provider_options),
        env={key: text for key, text in config.env.items() if os.environ.get(key) != text},
        custom_ops=config.custom_ops,
        python=(python,) if python else (),
    )


def overridden(recorded: Settings, asked: Settings) -> Settings:
    """The program's settings, but for those that the user gave."""
    changes = {
        name: getattr(recorded, name) | value if name in KEYED else value
        for name in Settings.__struct_fields__
        if (value := getattr(asked, name)) != getattr(Settings(), name)
    }
    return replace(recorded, **changes)
