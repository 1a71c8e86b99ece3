"""Whether cuDNN's attention ought to run here, and whether a program calls it."""

import re

import jax


def device():
    return jax.devices()[0]


def why_no_cudnn():
    """None if the hardware has cuDNN's attention. It asks nothing of the code under test."""
    kind = device().device_kind
    if device().platform != "gpu":
        return "JAX has found no GPU"
    capability = getattr(device(), "compute_capability", "")
    if not re.fullmatch(r"\d+\.\d+", capability):
        return f"{kind} is not an NVIDIA GPU"
    if float(capability) < 8:
        return f"{kind} has compute capability {capability}, and cuDNN's attention needs 8.0"
    return None


def cudnn_passes(program):
    """Which of cuDNN's passes a lowered or compiled program calls."""
    calls = re.findall(r"__cudnn\$fmhaSoftmax(Backward)?", program)
    return {"backward" if suffix else "forward" for suffix in calls}
