"""The guard around users' PyTorch modules."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from headwater.core.pytorch import evaluating

torch = pytest.importorskip("torch")
nn = torch.nn
X = torch.linspace(-1, 2, 24).reshape(8, 3)


class Network(nn.Module):
    """All that a call can change: statistics, counters, gradients and the random state."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("total", torch.zeros(()))

    def decode(self, x):
        self.calls += 1
        self.total = self.total + torch.rand(())
        return nn.functional.dropout(self.layers(x), 0.5, self.training)

    def forward(self, x):
        return self.decode(x)


def modes(network):
    return [module.training for module in network.modules()]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda network: network,
        lambda network: network.decode,
        lambda network: lambda x: network.decode(x),
        lambda network: partial(Network.decode, network),
        lambda network: lambda x, hidden=(network,): hidden[0](x),
    ],
    ids=["module", "method", "closure", "partial", "hidden"],
)
def test_a_network_runs_as_at_inference_and_is_left_as_it_was(wrap):
    network = Network()
    network(X).sum().backward()
    network.layers[0].eval()
    before, expected = copy.deepcopy(network), copy.deepcopy(network).eval()(X)
    gradients, state = [p.grad.clone() for p in network.parameters()], torch.get_rng_state()
    function = wrap(network)

    def interrupted():
        with evaluating(function):
            assert torch.equal(function(X), expected)
            function(X).sum().backward()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert modes(network) == modes(before)
    torch.testing.assert_close(network.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(map(torch.equal, gradients, (p.grad for p in network.parameters())))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore")
def test_a_network_traced_in_training_mode_keeps_its_statistics():
    traced = torch.jit.trace(nn.BatchNorm1d(3), X)
    before = traced.running_mean.clone()
    with evaluating(traced):
        traced(X)
    assert torch.equal(traced.running_mean, before)


def test_another_thread_goes_on_training_its_own_network():
    theirs = Network()
    with evaluating(Network()), ThreadPoolExecutor(1) as pool:
        pool.submit(theirs, X).result()
        assert all(modes(theirs))
    assert theirs.layers[1].num_batches_tracked == 1


def test_overlapping_guards_restore_a_network_only_when_the_last_ends():
    network, entered, leave = Network(), threading.Event(), threading.Event()

    def second():
        with evaluating(network):
            entered.set()
            leave.wait(10)

    with ThreadPoolExecutor(1) as pool:
        with evaluating(network):
            pool.submit(second)
            entered.wait(10)
        during = modes(network)
        leave.set()
    assert not any(during)
    assert all(modes(network))


def test_noise_does_not_repeat_in_nested_guards():
    with evaluating():
        with evaluating():
            first = torch.rand(3)
        assert not torch.equal(first, torch.rand(3))
