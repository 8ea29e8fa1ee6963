"""Replaces the times that real workers report, and spares tests the work that they repeat."""

from pathlib import Path

from onnxprof.profiler import peaks
from onnxprof.runtime.host import Host
from onnxprof.runtime.workers.process import WorkerProcess

_PROVIDER_CHECKS = {}


def edit_replies(monkeypatch, edit):
    """Pass each worker's replies through `edit(method, reply, config)`, which returns the new one.

    `config` is the message with which that worker last loaded a model.
    """
    ask = WorkerProcess.ask

    def edited(worker, method, wait_s=None, **arguments):
        if method == "load":
            worker.loaded_config = arguments["config"]
        reply = ask(worker, method, wait_s, **arguments)
        return edit(method, reply, getattr(worker, "loaded_config", None))

    monkeypatch.setattr(WorkerProcess, "ask", edited)


def inject_latency(monkeypatch, latency_ms):
    """Make every timed call take `latency_ms(config)`."""

    def edit(method, reply, config):
        if method == "run":
            ms, passes = latency_ms(config), reply.get("samples_ms")
            reply["ms"] = [ms * (len(passes[0]) if passes else 1)] * len(reply["ms"])
            reply["cpu_ms"] = sum(reply["ms"])
            if passes:
                reply["samples_ms"] = [[ms] * len(calls) for calls in passes]
        return reply

    edit_replies(monkeypatch, edit)


def model_bytes(config):
    return Path(config["model"]).stat().st_size


def skip_peaks(monkeypatch):
    monkeypatch.setattr(peaks, "_plans", lambda *_: [])


def check_providers_once(monkeypatch, device):
    """Try each provider once for each interpreter on the `device`, and not once for each test."""
    check = Host.why_unusable

    def remembered(host, provider):
        if (key := (device, host.interpreter.python, provider)) not in _PROVIDER_CHECKS:
            _PROVIDER_CHECKS[key] = check(host, provider)
        return _PROVIDER_CHECKS[key]

    monkeypatch.setattr(Host, "why_unusable", remembered)
