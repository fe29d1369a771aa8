"""`hw.causal.align`."""

import json

import numpy as np
import pandas as pd
import pytest

import headwater as hw
from headwater.causal import align
from headwater.plot.networks import alignment

torch = pytest.importorskip("torch")
nn = torch.nn

from tests.causal import networks as known  # noqa: E402

pytestmark = pytest.mark.slow
AT_S = {"layer": "hidden", "variable": "S", "output": "Y", "steps": 30}


def test_a_planted_subspace_is_found_and_the_network_left_alone():
    network, x, values = known.planted(0, count=400)
    found = align(network.train(), x, known.PLANTED, values, **AT_S)
    assert (found.verdict, found.witness) == ("supported", None)
    assert abs(found.basis[:, 0] @ network.rotation[:, 0]) > 0.97
    assert found.baseline < 0.8 < found.interval[0] < found.accuracy == 1
    assert network.training
    assert not any(m._forward_hooks or "forward" in vars(m) for m in network.modules())
    assert all(p.grad is None for p in network.parameters())
    assert json.loads(json.dumps(found.to_dict()))["layer"] == "hidden"


def test_another_route_to_the_same_answers_fails_with_a_true_witness():
    network, x, values = known.planted(0, count=400)
    found = align(network, x, known.algorithm(S="xor(A, C)", Y="where(B, S, C)"), values, **AT_S)
    assert (found.verdict, found.plain) == ("not exact", 1)
    base, source, axis = found.witness.base, found.witness.source, torch.tensor(found.basis).float()
    network.hidden.register_forward_hook(lambda m, i, h: h + (h.flip(0) - h) @ axis @ axis.T)
    assert network(torch.tensor(x[[base, source]]))[0].argmax() == found.witness.found
    wanted = values.A[source] != values.C[source] if values.B[base] else values.C[base]
    assert found.witness.expected == wanted != found.witness.found


def test_an_untrained_network_is_not_supported():
    x, values = known.equality_data(400, np.random.default_rng(0), 4)
    options = AT_S | {"layer": "0", "variable": "L", "dimensions": 8}
    found = align(known.equality_network(0, steps=0), x, known.EQUALITY, values, **options)
    assert found.verdict == "not exact"


def test_few_inputs_are_all_tried_however_often_they_repeat():
    network, x, values = known.planted(0, width=4, count=300)
    x = np.sign(x) * [1, 1, 1, 0]
    right, wrong = (
        align(network, x, known.PLANTED, values, basis=network.rotation[:, k], **AT_S)
        for k in (0, 2)
    )
    assert (right.verdict, right.interval, right.swaps) == ("exact", (1, 1), 24)
    assert wrong.verdict == "not exact"


def test_several_variables_and_a_sweep():
    network, x, values = known.planted(1, count=500)
    macro = known.algorithm(S="A and B", T="C", Y="xor(S, T)")
    both = align(network, x, macro, values, **AT_S | {"variable": ["S", "T"]})
    assert both.verdict == "supported"
    assert np.abs(np.diag(both.basis.T @ network.rotation[:, :2])).min() > 0.95
    swept = AT_S | {"layer": ["out", "hidden"], "dimensions": [3, 1]}
    found = align(network, x, macro, values, **swept)
    assert (found.layer, found.dimensions, len(found.sweep)) == ("hidden", (1,), 3)
    assert alignment(found).axes[1].images


def test_a_fault_in_one_rare_case_is_not_averaged_away():
    network, x, _ = known.planted(0, count=3000)
    values = pd.DataFrame(x[:, :3] > 0, columns=list("ABC")).assign(D=x[:, 5] > 1.9)
    macro = known.algorithm("ABCD", S="A and B", T="D", Y="xor(S, C, T)")
    found = align(network, x, macro, values, basis=network.rotation[:, 0], **AT_S)
    assert (found.verdict, found.accuracy > 0.95) == ("not exact", True)
    assert values.D[found.witness.base]


class Illusion(nn.Module):
    """The answer goes round `hidden`, which holds an unread copy and a unit that is 0."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Identity()

    def forward(self, x):
        s = x[:, 0].sign()
        return s + 2 * self.hidden(torch.stack([s, 0 * s, x[:, 1], x[:, 2]], dim=1))[:, 1]


def test_a_path_that_the_swap_itself_builds_is_warned_of():
    x, macro = np.random.default_rng(0).normal(size=(400, 3)), known.algorithm("A", S="A", Y="S")
    with pytest.warns(hw.HeadwaterWarning, match="does not use"):
        found = align(Illusion(), x, macro, {"A": x[:, 0] > 0}, **AT_S)
    assert (found.verdict, found.accuracy) == ("ambiguous", 1)


class Reader(nn.Module):
    """Answers with the parity of the last token that is not padding."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Embedding.from_pretrained(torch.randn(40, 6, generator=torch.Generator()))
        self.hidden.weight[:, 0] = 3.0 * (torch.arange(40) % 2) - 1.5

    def forward(self, input_ids, attention_mask):
        return {"logits": self.hidden(input_ids)[..., :1] * torch.tensor([0.0, 1.0, -1.0])}


def test_positions_padding_and_classes():
    rng = np.random.default_rng(0)
    tokens, length = rng.integers(40, size=(500, 4)), rng.integers(2, 5, 500)
    inputs = {"input_ids": tokens, "attention_mask": 1 * (np.arange(4) < length[:, None])}
    macro, values = (
        known.algorithm("A", S="A", Y="S + 5"),
        {"A": tokens[range(500), length - 1] % 2},
    )
    options = AT_S | {"classes": {5: 2, 6: 1}}
    found = [
        align(Reader(), inputs, macro, values, position=p, **options) for p in (-1, length - 1, 0)
    ]
    assert [one.verdict for one in found] == ["supported", "supported", "not exact"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer": "hiden"}, "Did you mean 'hidden'"),
        ({"variable": "s"}, "Did you mean 'S'"),
        ({"dimensions": 17}, "need 17 dimensions, and 'hidden' has 16"),
        ({"position": 0}, "Leave position out"),
        ({"basis": np.ones(3)}, r"\(16, 1\) is needed"),
        ({"values": {"A": np.ones(100)}}, "lacks B and C"),
        ({"values": {"A": np.ones(9)}}, "there are 100 inputs"),
        ({"macro": known.algorithm(S="A and bernoulli(0.5)", Y="S")}, "S is random"),
        ({"macro": known.algorithm(S="A", Y="B")}, "too few swaps of S change Y"),
        ({"macro": known.algorithm(S="A", Y="2*S")}, "has 2 outputs"),
        ({"macro": known.algorithm(S="A", Y="S/2")}, "no class"),
    ],
)
def test_mistakes_are_explained(change, message):
    network, x, values = known.planted(0, count=100)
    with pytest.raises(hw.InputError, match=message):
        align(network, x, **{"macro": known.PLANTED, "values": values, **AT_S, **change})


def test_the_tutorials_model_is_patched_as_a_plain_hook_would():
    pytest.importorskip("transformers")
    from examples.pronouns import task
    from headwater.causal._alignment.patching import Site

    try:
        network, inputs, _, _, pronouns = task()
    except OSError:
        pytest.skip("distilgpt2 cannot be had")
    inputs = {key: x[[0, -1]] for key, x in inputs.items()}
    site = Site(network, inputs, "transformer.h.4", -1, pronouns)
    with torch.no_grad():
        shift = site.activations.flip(0) - site.activations
        found = site.patched(torch.arange(2), shift)
        network.transformer.h[4].mlp.register_forward_hook(
            lambda m, i, h: torch.cat([h[:, :-1], h[:, -1:] + shift[:, None]], dim=1)
        )
        torch.testing.assert_close(
            found, network(**inputs).logits[:, -1, pronouns], atol=1e-2, rtol=0
        )
    assert (site.answers.tolist(), found.argmax(dim=1).tolist()) == ([0, 1], [1, 0])
