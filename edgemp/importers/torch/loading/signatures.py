"""Models that state what they take: exported programs, and the algorithms of stable-baselines3.

That package is known by its classes' names, so edgemp does not depend on it.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from edgemp.errors import EdgempError
from edgemp.importers.capture import Feed, Shape
from edgemp.importers.torch.internals import MappingKey, example_size, tree_leaves_with_path, tree_unflatten

_AGENT_BATCH = 2


@dataclass(frozen=True)
class Signature:
    feed: Feed
    names: list[str]
    """Each tensor that the model takes has its key in a dict here, or else its argument's name."""
    call: Callable[[nn.Module, list[Tensor]], Any]
    smallest_shapes: tuple[Shape, ...] = ()
    """These are the whole shapes, with a size of one along each open axis."""


def is_agent(model: Any) -> bool:
    return _is_stable_baselines(model, "BaseAlgorithm")


def was_trained_normalised(agent: Any) -> bool:
    """Tell whether an agent's observations went through a VecNormalize, which `predict` does not apply."""
    if (normaliser := agent.get_vec_normalize_env()) is not None:
        return bool(normaliser.norm_obs)
    # A loaded agent has lost its environment. An on-policy one keeps this record only behind a VecNormalize.
    raw = getattr(agent, "_last_original_obs", None)
    if raw is None or hasattr(agent, "rollout_buffer"):
        return raw is not None
    # An off-policy one always keeps it, so only a last observation that has left its bounds can tell.
    return _is_inside(agent.observation_space, raw) and not _is_inside(agent.observation_space, agent._last_obs)


def _is_inside(space: Any, values: Any) -> bool:
    if isinstance(values, dict):
        return all(_is_inside(space[key], part) for key, part in values.items())
    return values is None or not hasattr(space, "low") or bool(np.all((space.low <= values) & (values <= space.high)))


def module_and_signature(model: Any) -> tuple[nn.Module, Signature | None]:
    if isinstance(model, ExportedProgram):
        return model.module(), _of_program(model)
    if is_agent(model):
        return model.policy, _of_agent(model)
    if any(_is_stable_baselines(part, "BasePolicy") and hasattr(part.action_space, "low") for part in model.modules()):
        warnings.warn(
            "A stable-baselines3 policy's own outputs are neither rescaled nor clipped to its action space, as those of"
            " predict() are. To get predict()'s actions, freeze the algorithm itself: edgemp.freeze(agent, rows).",
            stacklevel=2,
        )
    return model, None


def _of_program(program: ExportedProgram) -> Signature:
    nodes, inputs = {node.name: node for node in program.graph.nodes}, program.graph_signature.user_inputs
    # These are tensors without values, and fixed settings.
    leaves = [nodes[name].meta["val"] if name in nodes else name for name in inputs]
    paths = [path for path, _ in tree_leaves_with_path(tree_unflatten(range(len(leaves)), program.call_spec.in_spec))]
    names = [
        str(path[-1].key if isinstance(path[-1], MappingKey) else name)
        for path, name, leaf in zip(paths, inputs, leaves, strict=True)
        if isinstance(leaf, Tensor)
    ]
    shapes = [tuple(map(example_size, leaf.shape)) for leaf in leaves if isinstance(leaf, Tensor)]
    is_batched = any(len(shape) > 1 for shape in shapes)

    def call(module: nn.Module, arguments: list[Tensor]) -> Any:
        remaining = iter(arguments)
        filled = [next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(filled, program.call_spec.in_spec)
        return module(*args, **kwargs)

    feed = Feed(tuple(shape[is_batched:] for shape in shapes), shapes[0][0] if is_batched else None)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    smallest = tuple(tuple(size if isinstance(size, int) else 1 for size in tensor.shape) for tensor in tensors)
    return Signature(feed, names, call, smallest)


def _of_agent(agent: Any) -> Signature:
    is_dict = hasattr(agent.observation_space, "keys")
    spaces = dict(agent.observation_space) if is_dict else {"observation": agent.observation_space}
    for space in spaces.values():
        if type(space).__name__ not in ("Box", "MultiBinary"):
            raise EdgempError(f"The agent observes {space}, but only real numbers can be frozen. Use a Box space.")

    shapes = tuple(space.shape for space in spaces.values())
    is_recurrent = hasattr(agent.policy, "lstm_actor")

    def call(policy: Any, arguments: list[Tensor]) -> dict[str, Tensor]:
        observation = dict(zip(spaces, arguments, strict=False)) if is_dict else arguments[0]
        if is_recurrent:
            distribution, (h, c) = policy.get_distribution(observation, tuple(arguments[-2:]), torch.zeros(1))
            return _answer(policy, distribution) | {"h": h, "c": c}
        if hasattr(policy.action_space, "low"):
            return {"action": _in_its_space(policy, policy._predict(observation, deterministic=True))}
        if hasattr(policy, "q_net"):
            return {"q_values": policy.q_net(observation)}
        return _answer(policy, policy.get_distribution(observation))

    if is_recurrent:
        whole = (*((1, *shape) for shape in shapes), *[agent.policy.lstm_hidden_state_shape] * 2)
        return Signature(Feed(whole, None), [*spaces, "h", "c"], call, whole)
    return Signature(Feed(shapes, _AGENT_BATCH), list(spaces), call)


def _answer(policy: Any, distribution: Any) -> dict[str, Tensor]:
    if hasattr(policy.action_space, "low"):
        return {"action": _in_its_space(policy, distribution.mode())}
    choices = distribution.distribution if isinstance(distribution.distribution, list) else [distribution.distribution]
    return {"probabilities": torch.cat([choice.probs for choice in choices], -1)}


def _in_its_space(policy: Any, action: Tensor) -> Tensor:
    """Do the last step of `predict`, which that does in NumPy."""
    action = action.flatten(1)
    space = policy.action_space
    low, high = (torch.tensor(np.ravel(bound), dtype=action.dtype) for bound in (space.low, space.high))
    if policy.squash_output:
        return action * ((high - low) / 2) + (high + low) / 2
    return action.clamp(low, high)


def _is_stable_baselines(thing: Any, kind: str) -> bool:
    return any(
        base.__name__ == kind and base.__module__.startswith("stable_baselines3.") for base in type(thing).__mro__
    )
