"""What the training of every network shares."""

import math

import torch


def training_device() -> torch.device:
    """A GPU if there is one, and else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def mixed_precision(device: torch.device) -> torch.autocast:
    """A context that computes in bfloat16 where the hardware has it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        has_bfloat16 = bool(torch.cuda.is_bf16_supported(including_emulation=False))
    else:
        has_bfloat16 = bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16)


def rate_share(step: int, steps: int, warm_up_steps: float) -> float:
    """The share of the full learning rate at a step: a linear warm-up, then a cosine down to 0."""
    return min((step + 1) / warm_up_steps, (1 + math.cos(math.pi * step / steps)) / 2)
