"""A box of a network's output, computed from its graph, is that box of the plain module's output."""

import logging
import weakref

import numpy as np
import pytest
import torch
from helpers import blobs, reference
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import UNet, gap, seeded, whole
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import cascade_dask as cd
from cascade_dask.detectors import Torch, architectures
from cascade_dask.detectors.torch import network
from cascade_dask.detectors.torch.graph import analysis
from cascade_dask.detectors.torch.graph.cropped import CroppedModule
from cascade_dask.detectors.torch.graph.graph import Graph
from cascade_dask.detectors.torch.graph.layers import Whole
from cascade_dask.detectors.torch.graph.record import record
from cascade_dask.detectors.torch.graph.rewrite import rewritten
from cascade_dask.geometry import Box

WIDTH = 3
RAW = {"normalize": {"mean": 800, "std": 300}, "activation": "none"}


class Lambda(nn.Module):
    """`function` of the input and of some layers."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def trained_norm(ndim):
    norm = getattr(nn, f"BatchNorm{ndim}d")(WIDTH)
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        tensor.data.uniform_(0.5, 2)
    return norm


@st.composite
def layers(draw, ndim):
    """One local layer, or a few, that keep the number of channels."""

    def each(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(ndim))

    def conv(inputs=WIDTH, kernel=3, **options):
        return getattr(nn, f"Conv{ndim}d")(inputs, WIDTH, kernel, **{"padding": 1, **options})

    def pool(kind):
        kernel = each(1, 3)
        padding = tuple(draw(st.integers(0, size // 2)) for size in kernel)
        return getattr(nn, f"{kind}Pool{ndim}d")(kernel, each(1, 2), padding, ceil_mode=draw(st.booleans()))

    def transposed():
        stride, kernel = each(1, 3), each(1, 4)
        padding, extra = (tuple(draw(st.integers(0, size - 1)) for size in sizes) for sizes in (kernel, stride))
        return getattr(nn, f"ConvTranspose{ndim}d")(WIDTH, WIDTH, kernel, stride, padding, extra, dilation=each(1, 2))

    def decoder():
        factors = each(1, 3)

        def forward(x, other, joined):
            skip = F.interpolate(other(x), scale_factor=factors, mode=linear)
            return joined(torch.cat([F.interpolate(x, skip.shape[2:]), skip], 1))

        return Lambda(forward, conv(), conv(2 * WIDTH, draw(st.sampled_from([3, 5])), padding=each(0, 2)))

    def residual(x, first, second):
        y = first(x)
        z = second(y)
        y.relu_()
        z += y
        return z * x.sigmoid() - 1

    linear = ("linear", "bilinear", "trilinear")[ndim - 1]
    widths = each(-1, 3) + each(-1, 3)
    box = tuple(slice(draw(st.integers(0, 2)), draw(st.sampled_from([None, -1]))) for _ in range(ndim))
    makers = [
        lambda: conv(kernel=each(1, 4), stride=each(1, 2), padding=each(0, 4), dilation=each(1, 2)),
        lambda: conv(kernel=each(1, 4), padding="same", groups=WIDTH),
        lambda: conv(padding=each(1, 2), padding_mode=draw(st.sampled_from(["reflect", "replicate"]))),
        lambda: nn.Sequential(conv(bias=False), trained_norm(ndim), nn.LeakyReLU(inplace=True), nn.Dropout()),
        lambda: nn.Sequential(nn.PReLU(WIDTH), trained_norm(ndim), nn.Softmax(1)),
        lambda: pool("Max"),
        lambda: pool("Avg"),
        transposed,
        lambda: nn.Upsample(scale_factor=each(1, 3), mode=draw(st.sampled_from(["nearest", linear]))),
        lambda: nn.Sequential(nn.Upsample(scale_factor=each(1, 3)), conv(), trained_norm(ndim)),
        decoder,
        lambda: Lambda(residual, conv(), conv()),
        lambda: Lambda(lambda x: F.pad(x, widths, value=2.0)),
        lambda: Lambda(lambda x: x[..., *box].relu_()),
        lambda: Lambda(lambda x: torch.cat([x[:, 1:], x[:, 0].unsqueeze(1) + x.mean(1, keepdim=True)], dim=1)),
    ]
    return draw(st.sampled_from(makers))()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=400)
@given(st.integers(1, 3), st.data())
def test_any_box_of_any_stack_of_local_layers(ndim, data):
    torch.manual_seed(0)
    module = nn.Sequential(*data.draw(st.lists(layers(ndim), min_size=1, max_size=4 - ndim // 2))).eval()
    values = torch.randn(2, WIDTH, *(data.draw(st.integers(7, 12)) for _ in range(ndim)))
    with torch.inference_mode():
        try:
            expected = module(values.clone())
        except RuntimeError:  # The layers have shrunk it to nothing.
            return
        if not expected.numel():
            return
        recording = record(module, values[:0].clone())
        assert not any(isinstance(node.layer, Whole) for node in recording.nodes)
        graph = Graph(rewritten(recording, torch.float32, values.device))
        for _ in range(3):
            lo = [data.draw(st.integers(0, n - 1)) for n in expected.shape[2:]]
            hi = [data.draw(st.integers(first + 1, n)) for first, n in zip(lo, expected.shape[2:], strict=True)]
            keep = Box.between(lo, hi)
            found = graph.run(values, recording.extents, keep)
            torch.testing.assert_close(found, expected[..., *keep.slices], rtol=1e-4, atol=1e-4)


@st.composite
def same_size_networks(draw):
    """A 1D encoder and decoder with random kernels, strides and kinds of resampling."""
    down, up = [], []
    for stride in draw(st.lists(st.integers(1, 3), min_size=1, max_size=2)):
        kernel = draw(st.integers(stride, 5))
        shrink = [
            nn.Conv1d(WIDTH, WIDTH, 2 * kernel - 1, stride, kernel - 1),
            nn.AvgPool1d(stride),
            nn.MaxPool1d(3, stride, 1),
        ]
        grow = [nn.Upsample(scale_factor=stride, mode=mode) for mode in ("nearest", "linear")]
        grow.append(nn.ConvTranspose1d(WIDTH, WIDTH, stride + 2, stride, 1))
        mode = draw(st.sampled_from(["zeros", "reflect"]))
        down += [nn.Conv1d(WIDTH, WIDTH, kernel, padding="same", padding_mode=mode), draw(st.sampled_from(shrink))]
        up = [draw(st.sampled_from(grow)), nn.Tanh(), *up]
    return nn.Sequential(*down, *up).eval()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=100)
@given(st.data())
def test_the_halo_and_stride_of_the_layers_leave_no_seam(data):
    torch.manual_seed(0)
    module, values = data.draw(same_size_networks()), torch.randn(1, WIDTH, 216)
    with torch.inference_mode():
        (halo,), (stride,) = analysis.reach(record(module, values[:0]))
        first = data.draw(st.integers(90, 110))
        lo, hi = (first - halo) // stride * stride, -(-(first + 1 + halo) // stride) * stride
        torch.testing.assert_close(module(values[..., lo:hi])[..., first - lo], module(values)[..., first])
    assert halo < 45


@pytest.mark.parametrize(
    "function",
    [lambda x, conv: conv(x - x.mean((2, 3), keepdim=True)), lambda x, conv: conv(x) * x.shape[-1] / 100],
    ids=["a global layer", "its input's size"],
)
def test_a_network_that_depends_on_its_whole_input_is_not_taken_for_a_local_one(function):
    stage = cd.Stage(Torch(Lambda(function, seeded(nn.Conv2d, 1, 1, 3, padding=1)), **RAW))
    assert "one block" in cd.plan(cd.Cascade([stage]), blobs((600, 600))).notes[0]


@torch.no_grad()
def cropped(module, shape, keep, batch=None):
    """The graph's output after a first call, or None; the module's; and the share of its arithmetic that was done."""

    def operations(_, weight, *__, out_shape):
        return 2 * np.prod(out_shape) * np.prod(weight[1:])

    values = torch.randn(batch or 2, 1, *shape, generator=torch.Generator().manual_seed(1))
    cropper = CroppedModule(module, batch)
    cropper.run(torch.zeros_like(values), shape, keep, None)
    mapping = {torch.ops.aten.mkldnn_convolution: operations}
    with FlopCounterMode(display=False, custom_mapping=mapping) as ours:
        found = cropper.run(values, shape, keep, None)
    with FlopCounterMode(display=False) as plain:
        expected = module(values)[..., *keep.slices]
    return found, expected, ours.get_total_flops() / max(plain.get_total_flops(), 1)


def exported(batch):
    auto = torch.export.Dim.AUTO
    shapes = None if batch else ({0: auto, 2: auto, 3: auto},)
    return torch.export.export(seeded(UNet).eval(), (torch.zeros(2, 1, 96, 96),), dynamic_shapes=shapes).module()


def squeeze_and_excite():
    def forward(x, first, weights, last):
        x = first(x)
        return last(x * weights(x.mean((2, 3), keepdim=True)).sigmoid())

    return Lambda(forward, nn.Conv2d(1, 4, 1), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 1, 7, padding=3))


def weight_normalised():
    return nn.utils.parametrizations.weight_norm(nn.Conv2d(1, 1, 3, padding=1))


@pytest.mark.parametrize(
    ("make", "batch", "most_work"),
    [
        (lambda: UNet().eval(), None, 0.3),
        (lambda: architectures.unet("resnet18", 3, 1, pretrained=False).eval(), None, 0.5),
        (lambda: exported(2), 2, 0.3),
        (lambda: exported(None), None, 0.3),
        (squeeze_and_excite, None, 0.3),
        (weight_normalised, None, 0.3),
    ],
    ids=["U-Net", "ResNet U-Net", "exported", "exported with free sizes", "global pooling", "weight norm"],
)
def test_a_ninth_of_the_output_takes_a_part_of_the_work(make, batch, most_work):
    found, expected, work = cropped(seeded(make), (96, 96), Box((32, 32), (64, 64)), batch)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert 0 < work < most_work


def through_a_view(x, conv):
    y = conv(x)
    y[..., 1:, :].mul_(2)
    return y


NOT_FOLLOWED = {
    "a branch on the values": lambda x, conv: conv(x) if x.sum() > 0 else -conv(x),
    "NumPy": lambda x, conv: conv(torch.from_numpy(x.numpy() * 2)),
    "a write through a view": through_a_view,
    "the size of the batch": lambda x, conv: conv(x) * min(x.shape[0], 1),
    "random numbers": lambda x, conv: conv(x) + torch.rand_like(x),
    "several outputs": lambda x, conv: conv(x).max(1, keepdim=True)[0],
}


@pytest.mark.parametrize("name", NOT_FOLLOWED)
def test_what_the_graph_would_not_repeat_is_left_to_the_module(name, caplog):
    module = seeded(lambda: Lambda(NOT_FOLLOWED[name], nn.Conv2d(1, 1, 3, padding=1)))
    with caplog.at_level(logging.INFO, "cascade_dask"):
        assert cropped(module, (16, 16), Box((4, 4), (12, 12)))[0] is None
    assert "computed in full" in caplog.text or "differs from" in caplog.text


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:The .grad attribute")
@pytest.mark.parametrize("is_part", [False, True])
def test_torchscript_gives_the_same_objects(run, is_part):
    plain, image = seeded(UNet, depth=1).eval(), blobs((64, 64))
    scripted = torch.jit.trace(plain, torch.zeros(1, 1, 32, 32))
    module = Lambda(lambda x, part: part(x) + 0 * x, scripted) if is_part else scripted
    scores = whole(plain, image[None])[0]
    result = run([cd.Stage(Torch(lambda: module, **RAW, ndim=2), 0, gap(scores), block=16)], image, workers=0)
    np.testing.assert_array_equal(result.labels, reference(scores, gap(scores)))


@torch.inference_mode()
def test_each_shape_takes_the_branch_that_the_module_does():
    module = seeded(
        lambda: Lambda(lambda x, conv: conv(x) * (2 if x.shape[-1] > 20 else 3), nn.Conv2d(1, 1, 3, padding=1))
    )
    cropper, keep = CroppedModule(module, None), Box((4, 4), (12, 12))
    for side in (16, 24, 18, 32):
        values = torch.randn(1, 1, side, side)
        torch.testing.assert_close(cropper.run(values, (side, side), keep, None), module(values)[..., *keep.slices])


@pytest.mark.parametrize("has_it", [False, True])
def test_bfloat16_is_used_on_a_processor_that_has_it_and_is_recorded(run, monkeypatch, has_it):
    if has_it and not network._cpu_has_bfloat16():
        pytest.skip("this processor has no bfloat16")
    monkeypatch.setattr(network, "_cpu_has_bfloat16", lambda: has_it)
    module, image = seeded(UNet), blobs((96, 120))
    scores = whole(module, image[None])[0]
    results = {
        precision: run(
            [cd.Stage(Torch(module, **RAW, precision=precision), 0, gap(scores), block=32)], image, workers=0
        )
        for precision in ("auto", "bfloat16")
    }
    recorded = [result.summary["stages"][0]["precision"] for result in results.values()]
    assert recorded == ["float32", "bfloat16" if has_it else "float32"]
    changed = (np.asarray(results["bfloat16"].labels) > 0) != (scores > gap(scores))
    assert changed.any() == has_it
    assert np.abs(scores - gap(scores))[changed].max(initial=0) < 0.02 * np.abs(scores).max()


@torch.inference_mode()
def test_recording_a_real_batch_holds_no_more_tensors_than_the_module_does():
    made, most_alive = [], 0

    def forward(x):
        nonlocal most_alive
        for _ in range(20):
            x = x + 1
            made.append(weakref.ref(x))
            most_alive = max(most_alive, sum(tensor() is not None for tensor in made))
        return x

    assert len(record(forward, torch.zeros(1, 1, 4, 4)).nodes) == 21
    assert most_alive <= 2
