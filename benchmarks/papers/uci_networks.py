"""Many of Gal and Ghahramani's one-hidden-layer networks, trained side by side as one model.

Every tensor starts with two axes, (split, candidate), and has its rows on the last axis.
"""

import math

import torch
from torch import Tensor

BATCH_ROWS = 128
LENGTH_SCALE = 1e-2


class Networks:
    """Dropout, dense, ReLU, dropout, dense; `rates` broadcasts to (splits, candidates)."""

    def __init__(self, splits: int, inputs: int, hidden: int, rates: Tensor) -> None:
        shape = (splits, rates.shape[1])
        self.rates = rates[..., None, None]
        self.hidden_weight = _glorot_uniform(*shape, hidden, inputs)
        self.hidden_bias = torch.zeros(*shape, hidden, 1)
        self.output_weight = _glorot_uniform(*shape, 1, hidden)
        self.output_bias = torch.zeros(*shape, 1, 1)

    def parameters(self) -> list[Tensor]:
        return [self.hidden_weight, self.hidden_bias, self.output_weight, self.output_bias]

    def sample(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One pass with dropout on: the kept inputs, the kept hidden units and the output."""
        kept = inputs * self._keep(inputs) / (1 - self.rates)
        kept = torch.cat([kept, torch.ones_like(kept[..., :1, :])], dim=-2)
        hidden = torch.cat([self.hidden_weight, self.hidden_bias], dim=-1) @ kept
        hidden.relu_().mul_(self._keep(hidden))
        output = (self.output_weight / (1 - self.rates)) @ hidden + self.output_bias
        return kept, hidden, output

    def gradients(self, inputs: Tensor, targets: Tensor, decay: Tensor) -> list[Tensor]:
        """Of MSE + decay * |weights|^2. Written out, because autograd is far slower here."""
        kept, hidden, output = self.sample(inputs)
        at_output = 2 * (output - targets) / targets.shape[-1]
        at_sum = at_output / (1 - self.rates)
        output_weight = at_sum @ hidden.mT
        first_layer = (hidden.sign_() @ (kept * at_sum).mT) * self.output_weight.mT
        return [
            first_layer[..., :-1] + 2 * decay * self.hidden_weight,
            first_layer[..., -1:].contiguous(),
            output_weight + 2 * decay * self.output_weight,
            at_output.sum(dim=-1, keepdim=True),
        ]

    def fit(self, inputs: Tensor, targets: Tensor, precisions: Tensor, epochs: int) -> None:
        rows = inputs.shape[-1]
        decay = LENGTH_SCALE**2 * (1 - self.rates) / (2 * rows * precisions[..., None, None])
        optimizer = torch.optim.Adam(self.parameters(), fused=True)
        for _ in range(epochs):
            for batch in torch.randperm(rows).split(BATCH_ROWS):
                gradients = self.gradients(inputs[..., batch], targets[..., batch], decay)
                for parameter, gradient in zip(self.parameters(), gradients, strict=True):
                    parameter.grad = gradient
                optimizer.step()

    def mixture_nll(self, inputs: Tensor, targets: Tensor, noise: Tensor, samples: int) -> Tensor:
        """Equation 8: each network's mean NLL under a mixture of one Gaussian per MC sample."""
        total = torch.zeros(self.output_bias.shape[:2])
        for row in range(inputs.shape[-1]):
            repeated = inputs[..., row, None].expand(-1, -1, -1, samples)
            chunks = [self.sample(chunk)[2] for chunk in repeated.split(BATCH_ROWS * 2, dim=-1)]
            errors = (torch.cat(chunks, dim=-1) - targets[..., row, None]).squeeze(-2)
            total += torch.logsumexp(-(errors**2) / (2 * noise[..., None]), dim=-1)
        return math.log(samples) + torch.log(2 * math.pi * noise) / 2 - total / inputs.shape[-1]

    def _keep(self, units: Tensor) -> Tensor:
        # The networks share one draw; each still sees independent masks at its own rate.
        return (torch.rand(units.shape[-2:]) >= self.rates).float()


def _glorot_uniform(*shape: int) -> Tensor:
    limit = math.sqrt(6 / (shape[-2] + shape[-1]))
    return torch.empty(shape).uniform_(-limit, limit)
