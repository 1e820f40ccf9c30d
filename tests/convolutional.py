"""Small seeded convolutional networks, built without PyTorch."""

import numpy as np

from edgemp.graph import windows
from edgemp.graph.layers import Add, Concat, Dropout, Input, Scale
from tests.networks import CURVES, Layers, activation, bundle_of, op


class Maps(Layers):
    """Grows a network layer by layer, and keeps the size of its latest feature map."""

    def __init__(self, channels, *size, seed=0):
        super().__init__(seed)
        self.size, x = size, Input(size=channels * int(np.prod(size)))
        self.node = windows.gathered(x, np.moveaxis(np.arange(x.width).reshape(channels, *size), 0, -1))

    @property
    def channels(self):
        return self.node.width // int(np.prod(self.size))

    def then(self, node):
        self.node = node
        if hasattr(node, "output_size"):
            self.size = node.output_size[-len(self.size) :]
        return self

    def convolve(self, channels, kernel, groups=1, **form):
        shape = channels, self.channels // groups, *np.broadcast_to(kernel, len(self.size))
        weight, bias = self.rng.normal(size=shape) * 1.3 / np.prod(shape[1:]) ** 0.5, self.rng.normal(0, 0.3, channels)
        return self.then(windows.convolved(self.node, self.size, weight, bias, groups=groups, **form))

    def pool(self, kind, kernel, stride=None, **form):
        return self.then(windows.pooled(self.node, self.size, kind, kernel, stride or kernel, **form))

    def pool_to(self, kind, target=1):
        return self.then(windows.adaptively_pooled(self.node, self.size, kind, target))

    def activate(self, kind="relu"):
        return self.then(CURVES[kind](self.node) if kind in CURVES else activation(self.node, kind))

    def drop(self, rate=0.2, channels=False):
        return self.then(Dropout(sources=(self.node,), rate=rate, channels=self.channels if channels else None))

    def normalise(self):
        scale, shift = np.tile(self.rng.normal([[0.7], [0]], 0.6, (2, self.channels)), int(np.prod(self.size)))
        return self.then(Scale(sources=(self.node,), scale=scale, shift=shift))

    def bundle(self, *widths, **fields):
        node = self.node
        for width in widths[:-1]:
            node = activation(self.dense(node, width))
        return bundle_of(self.dense(node, widths[-1]) if widths else node, **fields)


def image(**fields):
    """It has odd channel counts, groups, depthwise kernels, ragged windows and each kind of dropout."""
    maps = Maps(3, 11, 9).convolve(6, (3, 2), stride=(2, 1), padding=(1, 0)).normalise().activate().drop()
    maps.pool("max", 3, 2, padding=1).convolve(12, (5, 3), groups=6, padding=(2, 1)).activate("tanh").drop(0.1, True)
    maps.convolve(16, 2, groups=2, padding=1, dilation=(1, 2), mode="reflect").activate("leaky_relu").pool("max", 2, 1)
    return maps.pool("mean", 2, ceil_mode=True).bundle(7, 3, **fields)


def sequence(**fields):
    """It has a causal residual block, a gate, a signed dropout ahead of a maximum, and two global pools."""
    maps = Maps(2, 27).convolve(8, 3, padding=[(2, 0)], mode="edge").activate().normalise()
    skip = maps.node
    maps.drop(0.1).convolve(8, 3, dilation=2, padding=[(4, 0)]).activate("hardswish")
    maps.then(op("multiply", maps.node, activation(skip, "sigmoid"))).then(Add(sources=(skip, maps.node)))
    maps.convolve(8, 3, groups=8).drop(0.3).normalise().pool("max", 2, ceil_mode=True).convolve(5, 1)
    maps.activate().normalise().pool("max", 2, 1).drop().pool("mean", 2, 1).convolve(3, 2)
    pools = tuple(windows.adaptively_pooled(maps.node, maps.size, kind, 1) for kind in ("max", "mean"))
    return maps.then(Concat(sources=pools)).bundle(2, **fields)


def sensors(**fields):
    """Whole input channels are dropped, and so are the units of a long window ahead of its maximum."""
    maps = Maps(3, 20).drop(0.1, channels=True).convolve(4, 3).drop(0.25).pool_to("max").activate()
    return maps.bundle(2, **fields)
