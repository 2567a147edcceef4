"""The demo's 3D U-Net, trained for real somas. Its labels are model-labelled, by a difference of Gaussians."""

import numpy as np
import torch
from safetensors.torch import save_file
from scipy import ndimage
from torch.nn import functional

import cascade_dask as cd
from cascade_dask.demo.unet import UNet

NORMALIZE = {"mean": 300, "std": 300}
CROP = (12, 32, 32)
STEPS = 1200
LEAST_VOXELS = 20


def contrast(voxels):
    voxels = voxels.astype(np.float32)
    return ndimage.gaussian_filter(voxels, (0.6, 1.5, 1.5)) - ndimage.gaussian_filter(voxels, (2, 5, 5))


def somas_in(voxels):
    """A label image. The threshold finds about as many as a person sees."""
    labels, _ = ndimage.label(contrast(voxels) > 170)
    return np.where(np.bincount(labels.ravel())[labels] >= LEAST_VOXELS, labels, 0)


def train(path, voxels, truth, places):
    """Fit the network to `voxels` of (channels, z, y, x). Three crops in four lie over one of the rows of `places`."""
    random = np.random.default_rng(0)
    torch.manual_seed(0)
    network = UNet(len(voxels)).to(memory_format=torch.channels_last_3d)
    torch.nn.init.constant_(network.logits.bias, -4)  # Somas are rare.
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=STEPS)
    last = np.subtract(truth.shape, CROP)
    for _ in range(STEPS):
        corners = [*(random.choice(places, 3) - random.integers(0, CROP, (3, 3))), random.integers(0, last)]
        boxes = [tuple(map(slice, lo, lo + CROP)) for lo in np.clip(corners, 0, last)]
        inputs = (np.array([voxels[:, *box] for box in boxes], np.float32) - NORMALIZE["mean"]) / NORMALIZE["std"]
        wanted = np.array([truth[box] for box in boxes], np.float32)[:, None]
        optimizer.zero_grad()
        logits = network(torch.from_numpy(inputs).contiguous(memory_format=torch.channels_last_3d))
        functional.binary_cross_entropy_with_logits(logits, torch.from_numpy(wanted)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    save_file({name: weight.contiguous() for name, weight in network.state_dict().items()}, path)


def cascade_of(path, channels):
    """The network as a user would name it, with no block, halo or gate."""
    options = {"args": {"channels": channels}, "normalize": NORMALIZE, "activation": "sigmoid"}
    network = cd.detectors.Torch("cascade_dask.demo.unet:UNet", path=path, **options)
    return cd.Cascade([cd.Stage(network, min_size=LEAST_VOXELS)])
