"""Explains why a card, its driver and an onnxruntime build do not fit, and what to install."""

import sys

from onnxprof.runtime.devices.nvidia import Gpu, driver_cuda

# CUDA 13 and cuDNN 9.11 dropped the cards before this compute capability.
TURING = (7, 5)
# For each CUDA version: the oldest driver, and the oldest generation of cards, that it runs on.
NEEDS = {12: (525, (5, 0)), 13: (580, TURING)}
# The releases of onnxruntime-gpu and of CUPTI's bindings that are built for each.
_RELEASES = {12: ("<1.27", "==12.8.*"), 13: (">=1.27", "==13.0.*")}


def install_line(cuda: int, gpu: Gpu | None) -> str:
    """Return the pip command for a runtime with all the libraries of this CUDA version."""
    runtime, cupti = _RELEASES[cuda]
    packages = [f"onnxruntime-gpu[cuda,cudnn]{runtime}"]
    # The bindings are only built for Linux.
    packages += [f"cupti-python{cupti}"] * (sys.platform == "linux")
    if cuda == 12 and gpu and (gpu.capability or TURING) < TURING:
        packages.append("nvidia-cudnn-cu12<9.11")
    return "pip install " + " ".join(f'"{package}"' for package in packages)


def newest_usable(gpu: Gpu | None) -> int | None:
    """Return the newest CUDA version that runs on this card and driver, if any does."""
    driver, capability = driver_cuda() or max(NEEDS), gpu and gpu.capability
    fits = (cuda for cuda, (_, oldest) in NEEDS.items() if (capability or oldest) >= oldest)
    return max((cuda for cuda in fits if cuda <= driver), default=None)


def capability_text(capability: tuple[int, int] | None) -> str:
    return ".".join(map(str, capability)) if capability else "unknown"


def why_too_old(gpu: Gpu | None, cuda: int | None) -> str | None:
    """Explain why the GPU or its driver is too old for this major CUDA version, if either is."""
    if cuda is None or cuda not in NEEDS:
        return None
    (driver, oldest), otherwise = NEEDS[cuda], ""
    if usable := newest_usable(gpu):
        otherwise = (
            f". Or use onnxruntime-gpu for CUDA {usable}: in a new virtual environment, run "
            f"{install_line(usable, gpu)}, and pass --python VENV/bin/python to onnxprof, "
            "which need not be installed there"
        )
    if gpu and gpu.capability and gpu.capability < oldest:
        return (
            f"{gpu.name} is too old: it has compute capability {capability_text(gpu.capability)}, "
            f"and CUDA {cuda} needs {capability_text(oldest)}. Use a newer card{otherwise}"
        )
    if (supported := driver_cuda()) and supported < cuda:
        return (
            f"the driver is too old: it supports CUDA {supported}, and this onnxruntime needs "
            f"CUDA {cuda}. Install driver {driver} or later{otherwise}"
        )
    return None


def why_no_kernel_image(gpu: Gpu | None) -> str:
    """Explain CUDA's error "no kernel image is available"."""
    card, target = "this GPU", "native"
    if gpu and gpu.capability:
        card = f"{gpu.model}, which has compute capability {capability_text(gpu.capability)}"
        target = "".join(map(str, gpu.capability))
    newest = install_line(newest_usable(gpu) or max(NEEDS), gpu)
    return (
        f'this onnxruntime was not compiled for {card} ("no kernel image is available"). Try the '
        f"newest that your driver supports, with {newest} --upgrade. Or build it from source with "
        f"--cmake_extra_defines CMAKE_CUDA_ARCHITECTURES={target}"
    )
