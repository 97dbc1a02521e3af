"""Numbers recorded from the authors' implementation, reproduced by the code that trains. See reference/README.md."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import fnc_atari
import fnc_dmc
from helpers import update

FOLDER = Path(os.environ.get("FNC_REFERENCE_DIR") or Path(__file__).parent / "reference")
OUTPUTS, PARAMETERS, EXACT = 2e-5, 1e-6, 0
NO_AUGMENTATION = {"max_shift": 0, "intensity_noise": 0.0, "precision": "fp32", "compile": False}


class Vectors(dict):
    def __init__(self, name, device="cpu"):
        with np.load(FOLDER / f"{name}.npz") as file:
            super().__init__({key: torch.from_numpy(file[key]).to(device) for key in file})

    def group(self, prefix):
        return {key.removeprefix(prefix + "/"): value for key, value in self.items() if key.startswith(prefix + "/")}

    def check(self, key, actual, tolerance=OUTPUTS):
        actual = torch.as_tensor(actual).detach().to(self[key].device)
        torch.testing.assert_close(
            actual.double(), self[key].double(), rtol=0, atol=tolerance, msg=lambda m: f"{key}: {m}"
        )

    def check_group(self, prefix, actual, tolerance):
        assert self.group(prefix)
        for name in self.group(prefix):
            self.check(f"{prefix}/{name}", actual[name], tolerance)


class Stop(Exception):
    pass


def stop(*_):
    raise Stop


def spy(monkeypatch, owner, name):
    """Record the arguments and the result of each call."""
    calls, function = [], getattr(owner, name)

    def recording(*args):
        calls.append((args, function(*args)))
        return calls[-1][1]

    monkeypatch.setattr(owner, name, recording)
    return calls


def gradients(network):
    return {name: parameter.grad for name, parameter in network.named_parameters()}


def check_dnr(monkeypatch, script, vectors, prefix, agent, network, batch):
    """Run a real update as far as the end of DNR, with the recorded moments and draws."""
    parameters = dict(network.named_parameters())
    moments = {
        kind: {n: agent.optimizer.state[p][kind] for n, p in parameters.items()} for kind in ("exp_avg", "exp_avg_sq")
    }
    for kind, live in moments.items():
        for name, value in vectors.group(kind).items():
            live[name].copy_(value)
    fresh = {parameters[name]: value for name, value in vectors.group("fresh").items()}
    monkeypatch.setattr(script, "fresh_weights", lambda weight, dim, neurons: fresh[weight].transpose(0, dim)[neurons])
    monkeypatch.setattr(script, "augment", stop)
    agent.fast_sample = lambda *_: batch
    with pytest.raises(Stop):
        update(agent, None)
    if agent.args.device == "cuda":  # stopping skipped the update's own wait for its side stream
        torch.cuda.synchronize()

    vectors.check_group(f"{prefix}/params_after", parameters, PARAMETERS)
    for kind, live in moments.items():
        vectors.check_group(f"{prefix}/{kind}_after", live, EXACT)
    for name in parameters.keys() - vectors.group(f"{prefix}/params_after").keys():
        vectors.check(f"params/{name}", parameters[name], EXACT)


def atari_agent(weights, device, **changes):
    n_atoms, hidden_size = weights["value.weight"].shape
    channels = tuple(len(weights[f"encoder.stage{stage}.conv.bias"]) for stage in range(3))
    sizes = {"n_atoms": n_atoms, "hidden_size": hidden_size, "impala_channels": channels}
    args = replace(fnc_atari.Args(), device=device, **NO_AUGMENTATION, **sizes, **changes)
    agent = fnc_atari.Agent(args, n_actions=len(weights["advantage.bias"]) // n_atoms)
    agent.online.load_state_dict(weights)
    return agent


def test_atari_update(monkeypatch, device):
    v = Vectors("atari_update", device)
    size, spr_steps = v["batch/spr_mask"].shape
    changes = {"dnr": False, "max_grad_norm": 0, "priority_exponent": 0, "batch_size": size, "spr_steps": spr_steps}
    agent = atari_agent(v.group("online"), device, **changes)
    agent.target.load_state_dict(v.group("target"))
    batch = fnc_atari.Batch(
        states=torch.cat([v["batch/states"].transpose(0, 1), v["batch/bootstrap_state"][None]]),
        actions=v["batch/actions"].T,
        returns=v["batch/nstep_return"],
        discounts=v["batch/discount"] * ~v["batch/terminal"],
        spr_mask=v["batch/spr_mask"].T.bool(),
        weights=v["batch/importance_weights"],
        slots=torch.arange(size),
    )
    pixels = fnc_atari.as_input(batch.states, "fp32")
    v.check("expected/q_values", agent.online(pixels[0]))
    v.check("expected/bootstrap_q_online", agent.online(pixels[-1]))
    v.check("expected/bootstrap_q_target", agent.target(pixels[-1]))

    agent.fast_sample = lambda *_: batch
    targets, losses = spy(monkeypatch, fnc_atari, "bellman_target"), spy(monkeypatch, agent, "fast_losses")
    update(agent, None)
    v.check("expected/target_distribution", targets[0][1])
    for name, value in zip(("total_loss", "c51_loss", "spr_loss"), losses[0][1], strict=True):
        v.check(f"expected/{name}", value)
    v.check("expected/grad_norm", agent.losses["grad_norm"])
    v.check_group("grad", gradients(agent.online), OUTPUTS)

    update(agent, None)
    v.check("expected/total_loss_second_update", agent.losses["loss"])
    v.check_group("online_after", agent.online.state_dict(), PARAMETERS)
    v.check_group("target_after", agent.target.state_dict(), PARAMETERS)


@pytest.mark.parametrize("threshold", ["0", "0.1"])
def test_atari_dnr(monkeypatch, device, threshold):
    v = Vectors("atari_dnr", device)
    agent = atari_agent(v.group("params"), device, dormant_threshold=float(threshold), dnr_beta=v["beta"].item())
    batch = fnc_atari.Batch(v["states"][None], v["states"].new_zeros(1, len(v["states"])).long(), *[torch.ones(1)] * 5)
    scores, masks = spy(monkeypatch, fnc_atari, "dormancy_scores"), spy(monkeypatch, fnc_atari, "reactivate")
    check_dnr(monkeypatch, fnc_atari, v, f"unit/threshold_{threshold}", agent, agent.online, batch)
    [((activations,), score)], [((mask, *_), _)] = scores, masks
    v.check("unit/activations", activations)
    v.check("unit/scores", score)
    v.check("unit/effective_rank", fnc_atari.effective_rank(activations))
    v.check(f"unit/threshold_{threshold}/mask", mask, EXACT)


def test_atari_schedules():
    v, args = Vectors("atari_schedule"), fnc_atari.Args()
    n, gamma = zip(*(fnc_atari.anneal(updates, args) for updates in v["gradient_steps"].tolist()), strict=True)
    v.check("n_step", n, EXACT)
    v.check("gamma", gamma, PARAMETERS)
    v.check("epsilon", [fnc_atari.epsilon(step, args) for step in v["agent_steps"].tolist()], PARAMETERS)


def dmc_agent(weights, action_size, device, **changes):
    channels = tuple(len(weights[f"encoder.conv{i}.bias"]) for i in range(4))
    sizes = {"channels": channels, "latent_size": len(weights["norm.bias"]), "hidden_size": len(weights["q1.fc0.bias"])}
    agent = fnc_dmc.Agent(replace(fnc_dmc.Args(), device=device, **NO_AUGMENTATION, **sizes, **changes), action_size)
    agent.critic.load_state_dict(weights)
    return agent


def test_dmc_update(monkeypatch, device):
    v = Vectors("dmc_update", device)
    size, action_size = v["batch/actions"].shape
    agent = dmc_agent(v.group("critic"), action_size, device, dnr=False, adam_eps=1e-8, batch_size=size)
    agent.target.load_state_dict(v.group("target"))
    agent.actor.load_state_dict(v.group("actor") | {"log_temperature": v["log_temperature"]})
    states = torch.stack([v["batch/observations"], v["batch/next_observations"]])
    terminals = v["batch/not_terminal"] == 0
    batch = fnc_dmc.Batch(states, v["batch/actions"][None], v["batch/rewards"], terminals, ~terminals[None])
    agent.fast_sample = lambda *_: batch
    noise = iter([v["noise/next_action"], v["noise/actor_action"]])
    monkeypatch.setattr(torch, "randn_like", lambda _: next(noise))
    actions, q = spy(monkeypatch, agent.actor, "forward"), spy(monkeypatch, agent.critic, "forward")
    targets, grads = spy(monkeypatch, fnc_dmc, "td_target"), []
    agent.optimizer.register_step_pre_hook(lambda *_: grads.append((gradients(agent.critic), gradients(agent.actor))))
    update(agent, None)

    v.check("expected/q1", q[0][1][0])
    v.check("expected/q2", q[0][1][1])
    v.check("expected/next_action", actions[0][1][0])
    v.check("expected/next_log_prob", actions[0][1][1])
    v.check("expected/td_target", targets[0][1])
    for name in ("critic_loss", "actor_loss", "entropy"):
        v.check(f"expected/{name}", agent.losses[name])
    v.check("expected/temperature_loss", agent.losses["alpha_loss"])
    v.check_group("critic_grad", grads[0][0], OUTPUTS)
    v.check_group("actor_grad", grads[1][1], OUTPUTS)
    v.check("log_temperature_grad", grads[1][1]["log_temperature"])
    for name, weights in agent.networks().items():
        v.check_group(f"{name}_after", weights, PARAMETERS)
    v.check("log_temperature_after", agent.actor.log_temperature, PARAMETERS)


@pytest.mark.parametrize("threshold", ["0", "0.1"])
def test_dmc_dnr(monkeypatch, device, threshold):
    v = Vectors("dmc_dnr", device)
    changes = {"dormant_threshold": float(threshold), "dnr_beta": v["beta"].item()}
    agent = dmc_agent(v.group("params"), v["actions"].shape[1], device, **changes)
    batch = fnc_dmc.Batch(v["observations"][None], v["actions"][None], *[torch.ones(1)] * 3)
    scores, masks = spy(monkeypatch, fnc_dmc, "dormancy_scores"), spy(monkeypatch, fnc_dmc, "reactivate")
    check_dnr(monkeypatch, fnc_dmc, v, f"threshold_{threshold}", agent, agent.critic, batch)
    for q, ((activations,), score), ((mask, *_), _) in zip(("q1", "q2"), scores, masks, strict=True):
        v.check(f"{q}/activations", activations)
        v.check(f"{q}/scores", score)
        v.check(f"{q}/effective_rank", fnc_dmc.effective_rank(activations))
        v.check(f"threshold_{threshold}/{q}_mask", mask, EXACT)
