"""stable-baselines3's algorithms give what their `predict` does."""

from contextlib import nullcontext

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import edgemp
from edgemp import reference
from tests.importers.models import ROWS

JOINTS = spaces.Box(np.float32([-2, 0, -0.1]), np.float32([2, 0.5, 0.3]))
SENSORS = spaces.Box(-9, 9, (4,))
NAMED_SENSORS = spaces.Dict({"angles": spaces.Box(-9, 9, (3,)), "speed": spaces.Box(-9, 9, (1,))})


class Robot(gymnasium.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions


def agent_of(algorithm, actions=JOINTS, env=None, **options):
    env = env or Robot(SENSORS, actions)
    policy = "MultiInputPolicy" if env.observation_space == NAMED_SENSORS else "MlpPolicy"
    options |= {} if algorithm in (PPO, A2C) else {"buffer_size": 1}
    agent = algorithm(policy, env, seed=0, device="cpu", policy_kwargs={"net_arch": [8]}, **options)
    for parameter in agent.policy.parameters():
        parameter.data = 0.5 * torch.randn_like(parameter)
    return agent


def plain(agent, inputs=ROWS, **options):
    return reference.plain(edgemp.freeze(agent, inputs, allow_deterministic=True, **options).network, ROWS)


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(PPO, {}), (PPO, {"use_sde": True}), (A2C, {}), (SAC, {}), (SAC, {"use_sde": True}), (TD3, {})],
)
def test_actions_are_rescaled_or_clipped(algorithm, options):
    agent = agent_of(algorithm, **options)
    np.testing.assert_allclose(plain(agent, None), agent.predict(ROWS, deterministic=True)[0], atol=1e-5)


def test_dqn_gives_its_q_values():
    agent = agent_of(DQN, spaces.Discrete(3))
    np.testing.assert_allclose(plain(agent), agent.q_net(torch.tensor(ROWS)).detach(), atol=1e-5)


@pytest.mark.parametrize("sensors", [SENSORS, NAMED_SENSORS])
def test_vec_normalize_goes_in_as_the_input_scaler(sensors):
    is_named = sensors is NAMED_SENSORS
    env = DummyVecEnv([lambda: Robot(sensors, JOINTS)])
    env = VecNormalize(env, clip_obs=1.5, norm_obs_keys=["angles"] if is_named else None)
    raw = {"angles": ROWS[:, :3], "speed": ROWS[:, 3:]} if is_named else ROWS
    (env.obs_rms["angles"] if is_named else env.obs_rms).update(0.5 * (raw["angles"] if is_named else raw) + 0.2)
    agent = agent_of(SAC, env=env)
    expected = agent.predict(env.normalize_obs(raw), deterministic=True)[0]
    np.testing.assert_allclose(plain(agent, raw, input_scaler=env), expected, atol=1e-5)
    with pytest.raises(edgemp.EdgempError, match=r"VecNormalize.*input_scaler"):
        plain(agent, raw)
    np.testing.assert_allclose(
        plain(agent, raw, input_scaler=(0, 1)), agent.predict(raw, deterministic=True)[0], atol=1e-5
    )


def test_a_bare_policy_keeps_its_own_outputs_with_a_warning():
    actor = agent_of(TD3).actor
    with pytest.warns(UserWarning, match="neither rescaled nor clipped"):
        np.testing.assert_allclose(plain(actor), actor(torch.tensor(ROWS)).detach(), atol=1e-5)


def test_a_saved_agent_and_a_discrete_observation_are_explained(tmp_path):
    agent_of(PPO).save(tmp_path / "agent.zip")
    with pytest.raises(edgemp.EdgempError, match=r"stable-baselines3 agent.*PPO\.load"):
        edgemp.freeze(tmp_path / "agent.zip")
    with pytest.raises(edgemp.EdgempError, match=r"observes Discrete\(5\)"):
        edgemp.freeze(agent_of(PPO, env=Robot(spaces.Discrete(5), JOINTS)))


@pytest.mark.parametrize("is_normalised", [False, True])
def test_a_loaded_off_policy_agent_may_show_its_normaliser(is_normalised, tmp_path):
    env = DummyVecEnv([lambda: gymnasium.wrappers.RescaleObservation(gymnasium.make("Pendulum-v1"), 20.0, 30.0)])
    SAC("MlpPolicy", VecNormalize(env) if is_normalised else env, buffer_size=9, seed=0).learn(5).save(tmp_path / "a")
    with pytest.raises(edgemp.EdgempError, match="VecNormalize") if is_normalised else nullcontext():
        edgemp.freeze(SAC.load(tmp_path / "a"), allow_deterministic=True)
