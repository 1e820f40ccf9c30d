"""Group the inputs of a long window or an image by channel, so that nothing is fitted to each position."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from edgemp.errors import EdgempError
from edgemp.graph.layers import Activation, Convolution, Dropout, Gather, Node, Pool, Recurrence, Scale, Slice
from edgemp.graph.network import Network
from edgemp.support.arrays import Float32

Indices = NDArray[np.intp]

_MOST_WATCHED_SINGLY = 128


@dataclass(frozen=True, eq=False)
class InputChannels:
    members: tuple[slice, ...]
    """Each channel's inputs are evenly spaced. An input that no feature map reads is a channel by itself."""
    axis: tuple[int, int] | None = None
    """If the model reads its inputs as channels, this is where they are in a row's shape (0 or -1), and how many."""

    @classmethod
    def singly(cls, width: int) -> "InputChannels":
        return cls(tuple(slice(each, each + 1, 1) for each in range(width)))

    @classmethod
    def of(cls, network: Network) -> "InputChannels":
        width = network.input.width
        is_taken, members = np.zeros(width, bool), []
        for inputs in _channels_read(network):
            # The even spacing takes in what a crop leaves out between the lines of an image.
            channel = slice(int(inputs[0]), int(inputs[-1]) + 1, int(np.gcd.reduce(np.diff(inputs))))
            if not is_taken[channel].any():
                is_taken[channel] = True
                members.append(channel)
        members += [slice(each, each + 1, 1) for each in np.flatnonzero(~is_taken).tolist()]
        members.sort(key=lambda channel: channel.start)
        axis = (-1 if members[0].step > 1 else 0, len(members)) if 1 < len(members) < width else None
        return cls(tuple(members) if width > _MOST_WATCHED_SINGLY else cls.singly(width).members, axis)

    def check_axes(self, shape: tuple[int, ...]) -> None:
        """Refuse rows whose channels are at the other end than the model's, since they flatten just as well."""
        if self.axis is None:
            return
        place, count = self.axis
        other_end = -1 - place
        if shape[place] != count and shape[other_end] == count:
            raise EdgempError(
                f"Each row of the inputs has the shape {shape}, but the model takes its {count} channels"
                f" {'last' if place else 'first'}. Move that axis. If the order is right, flatten each row."
            )

    @cached_property
    def of_input(self) -> Indices:
        """Return the number of each input's channel."""
        numbers = np.zeros(max(channel.stop for channel in self.members), np.intp)
        for number, channel in enumerate(self.members):
            numbers[channel] = number
        return numbers

    @property
    def are_grouped(self) -> bool:
        return len(self.members) < len(self.of_input)

    def extremes(self, rows: Float32) -> Float32:
        """Return the lowest and the highest value of each channel in each row, as (2, rows, channels).

        Where each input is its own channel the two are the same, and the shape is (1, rows, channels).
        """
        if not self.are_grouped:
            return rows[None]
        by_channel = (rows[:, channel] for channel in self.members)
        return np.stack([(values.min(1), values.max(1)) for values in by_channel], axis=-1)


def _channels_read(network: Network) -> list[Indices]:
    """List, in rising order, the inputs in each channel of each feature map that is made from the inputs alone."""
    origins: dict[Node, Indices] = {network.input: np.arange(network.input.width)}
    found = []
    for node in network.nodes:
        if len(node.sources) != 1 or (units := origins.get(node.source)) is None:
            continue
        if channels := _channels_taken(node):
            found += [np.unique(inputs[inputs >= 0]) for inputs in units.reshape(-1, channels).T]
        elif isinstance(node, Gather):
            origins[node] = np.append(units, -1)[node.index()]
        elif isinstance(node, Slice):
            origins[node] = units[node.start : node.stop]
        elif isinstance(node, Scale | Dropout | Activation):
            origins[node] = units
    return [inputs for inputs in found if len(inputs) > 1]


def _channels_taken(node: Node) -> int | None:
    if isinstance(node, Recurrence):
        return node.cell.input.width
    if isinstance(node, Convolution):
        return node.input_channels
    return node.channels if isinstance(node, Pool) else None
