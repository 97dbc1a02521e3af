"""Dormant neuron reactivation and resets."""

import math

import pytest
import torch

import fnc_atari
import fnc_dmc
from helpers import agent_and_replay, differing, flatten, small_args, update

IMPALA = [f"encoder.stage{stage}.block{block}.conv" for stage in range(3) for block in range(2)]
HEAD = {"projection": ["advantage", "value", "predictor"]}
TRANSITION = {"transition.conv0": ["transition.conv1"]}
NATURE = {"encoder.0": ["encoder.1"], "encoder.1": ["encoder.2"], "encoder.2": ["projection", "transition.conv0"]}
Q_HEADS = {"q1.fc0": ["q1.fc1"], "q2.fc0": ["q2.fc1"]}
DMC_REST = {f"encoder.conv{i}": [f"encoder.conv{i + 1}"] for i in range(3)} | {"encoder.conv3": ["latent"]}
DMC_REST |= {f"{head}.fc1": [f"{head}.fc2"] for head in ("q1", "q2", "transition")} | {
    "transition.fc0": ["transition.fc1"]
}
CASES = {
    "atari-head": (fnc_atari, {}, HEAD),
    "atari-all": (fnc_atari, {"dnr_layers": "all"}, HEAD | TRANSITION | {f"{c}0": [f"{c}1"] for c in IMPALA}),
    "nature-all": (fnc_atari, {"dnr_layers": "all", "encoder": "nature", "noisy_std": 0.5}, HEAD | TRANSITION | NATURE),
    "dmc-head": (fnc_dmc, {}, Q_HEADS),
    "dmc-all": (fnc_dmc, {"dnr_layers": "all", "spr_weight": 1.0}, Q_HEADS | DMC_REST),
}


def trained_network(agent):
    return agent.online if isinstance(agent, fnc_atari.Agent) else agent.critic


@pytest.mark.parametrize(("script", "changes", "readers"), CASES.values(), ids=CASES)
@torch.no_grad()
def test_planted_dead_neurons_revive_and_no_other_weight_changes(script, changes, readers):
    agent, replay = agent_and_replay(script, small_args(script, **changes))
    network = trained_network(agent)
    batch = replay.sample(8, *(agent.schedule(0) if script is fnc_atari else ()))
    names = {layer: name for name, layer in network.named_modules()}
    for layer in network.readers():  # neuron 1 is dead in every hidden layer, and all others are alive
        layer.weight.abs_()
        layer.bias.fill_(100)
        layer.weight[1], layer.bias[1] = -0.01, -1e12
    for state in agent.optimizer.state.values():
        state["exp_avg"].fill_(1)
    before = flatten(network.state_dict())

    def reactivate():
        dormant = agent.dormant(batch.states[0], batch.actions[0])
        for layer, mask in dormant.items():
            script.reactivate(mask, layer, agent.readers[layer], agent.optimizer, beta=0.5)
        return {names[layer]: mask.nonzero()[:, 0].tolist() for layer, mask in dormant.items()}

    assert reactivate() == dict.fromkeys(readers, [1])  # noqa: RUF024
    expected = {name: torch.zeros_like(value, dtype=torch.bool) for name, value in before.items()}
    for layer, its_readers in readers.items():
        expected[f"{layer}.weight"][1] = expected[f"{layer}.bias"][1] = True
        for reader in its_readers:
            area = {"projection": 7 * 7, "latent": 4 * 4}.get(reader, 1)
            expected[f"{reader}.weight"][:, area : 2 * area] = True
    for name, parameter in network.named_parameters():
        assert torch.equal(parameter != before[name], expected[name]), name
        forgotten = agent.optimizer.state[parameter]["exp_avg"] == 0
        assert torch.equal(forgotten, expected[name] & name.endswith("weight")), name

    for _ in range(40):  # a fresh draw can be dead too
        still_dormant = reactivate()
    assert all(1 not in neurons for neurons in still_dormant.values())


@pytest.mark.parametrize("script", [fnc_atari, fnc_dmc])
@pytest.mark.parametrize("dnr", [True, False])
def test_updates_reactivate_only_with_dnr_and_dormancy_is_measured_either_way(script, dnr):
    agent, replay = agent_and_replay(script, small_args(script, dnr=dnr))
    layers = [agent.online.projection] if script is fnc_atari else [agent.critic.q1.fc0, agent.critic.q2.fc0]
    for layer in layers:
        layer.bias.data.fill_(100)[: len(layer.bias) // 4] = -100
    assert agent.plasticity(replay, 0)["dormant_ratio"] == 0.25
    for _ in range(30):
        update(agent, replay)
    assert agent.plasticity(replay, 0)["dormant_ratio"] == pytest.approx(0 if dnr else 0.25, abs=0.07)


def test_the_fixed_shape_form_that_a_gpu_takes_gives_the_same_weights(monkeypatch):
    class NotOnCpu(torch.Tensor):
        is_cpu = False

    def draw(weight, dim, neurons):
        shapes.append(weight.transpose(0, dim)[neurons].shape[0])
        return weight.transpose(0, dim)[neurons].cos()

    monkeypatch.setattr(fnc_atari, "fresh_weights", draw)
    states, shapes = [], []
    for kind in (torch.Tensor, NotOnCpu):
        torch.manual_seed(0)
        agent, replay = agent_and_replay(fnc_atari, small_args(fnc_atari, "fnc-small", dnr=False))
        update(agent, replay)
        layer = agent.online.encoder[2]
        mask = (torch.arange(64) % 4 == 0).as_subclass(kind)
        fnc_atari.reactivate(mask, layer, agent.readers[layer], agent.optimizer, 0.5)
        states.append(agent.state_dict())
    assert shapes == [16, 16 * 49, 16, 64, 64 * 49, 67]
    assert not differing(*states)


@pytest.mark.parametrize("shape", [(300, 500), (64, 32, 3, 3)])
@pytest.mark.parametrize("dim", [0, 1])
def test_fresh_weights_are_xavier_uniform_for_the_whole_layer(shape, dim):
    fresh = fnc_atari.fresh_weights(torch.empty(shape), dim, torch.arange(20))
    xavier = torch.nn.init.xavier_uniform_(torch.empty(shape))
    assert (fresh.min().item(), fresh.max().item()) == pytest.approx(
        (xavier.min().item(), xavier.max().item()), rel=0.01
    )


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].item()


def test_an_atari_reset():
    agent, replay = agent_and_replay(fnc_atari, small_args(fnc_atari, "fnc-small", reset_keep=0.8))
    update(agent, replay)
    before, addresses = flatten(agent.state_dict()), [p.data_ptr() for p in agent.parameters]
    agent.reset()
    after = flatten(agent.state_dict())
    for name, parameter in agent.online.named_parameters():
        keep = 0.8 if name.split(".")[0] in ("encoder", "transition") else 0
        draws = [
            (after[f"tensors/{n}/{name}"] - keep * before[f"tensors/{n}/{name}"]) / (1 - keep)
            for n in ("online", "target")
        ]
        if parameter.dim() == 1:
            assert max(draw.abs().max() for draw in draws) < 1e-8
        else:
            bound = math.sqrt(6 / sum(torch.nn.init._calculate_fan_in_and_fan_out(parameter)))
            assert [draw.abs().max().item() for draw in draws] == pytest.approx([bound] * 2, rel=0.01)
            assert abs(correlation(*draws)) < 0.1
            assert abs(correlation(draws[0], before[f"tensors/online/{name}"])) < 0.1
        assert after[f"tensors/adam/{name}/step"] == 0
        for moment in (f"tensors/adam/{name}/exp_avg", f"tensors/adam/{name}/exp_avg_sq"):
            assert before[moment].any()
            assert torch.equal(after[moment], before[moment] * (keep > 0))
    assert agent.schedule(0)[:2].tolist() == pytest.approx([10, 0.97], abs=1e-7)
    assert addresses == [p.data_ptr() for p in agent.online.parameters()]


def test_a_dmc_reset():
    agent, replay = agent_and_replay(fnc_dmc, small_args(fnc_dmc))
    update(agent, replay)
    before = flatten(agent.state_dict()["tensors"])
    agent.reset()
    after = flatten(agent.state_dict()["tensors"])
    for name, value in after.items():
        assert torch.equal(value, before[name]) == ("encoder" in name) or not before[name].any(), name
        assert not (name.startswith("adam") and "encoder" not in name and value.any())
    assert {name.split(".")[0] for name in differing(agent.critic.state_dict(), agent.target.state_dict())} == {
        "encoder"
    }
    assert agent.actor.log_temperature.exp().item() == pytest.approx(0.1)


def test_dmc_initialization():
    agent = fnc_dmc.Agent(fnc_dmc.Args(device="cpu", compile=False), 6)
    for layer, gain in ((agent.critic.encoder.conv2, 2), (agent.critic.q1.fc1, 2), (agent.actor.log_std, 1)):
        weight = layer.weight.flatten(1)
        torch.testing.assert_close(weight @ weight.T, gain * torch.eye(len(weight)))
    assert agent.actor.latent.weight.std().item() == pytest.approx(4096**-0.5, rel=0.01)
