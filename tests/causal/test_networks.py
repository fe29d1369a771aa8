"""`hw.causal.align`."""

import json

import numpy as np
import pandas as pd
import pytest

import headwater as hw
from headwater.causal import align

torch = pytest.importorskip("torch")
nn = torch.nn

from headwater.causal._alignment.patching import Runner, Site  # noqa: E402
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
    x, values = known.equality_data(150, np.random.default_rng(0), 4)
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
    assert "hidden" in str(found)
    assert hw.plot.alignment(found).axes[1].images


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


def tiny_transformer(name, **config):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    return kind(kind.config_class(vocab_size=30, bos_token_id=0, eos_token_id=0, **config)).eval()


def gpt2():
    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return tiny_transformer("GPT2LMHeadModel", initializer_range=0.3, **sizes)


def padded(prompts, side, prefix=""):
    ids = nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_side=side)
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": (ids > 0).long()}


def prompts_of(lengths):
    rng = np.random.default_rng(len(lengths) + lengths[0])
    return [torch.tensor(rng.integers(1, 30, length)) for length in lengths]


def assert_patched_as_a_hook_would(network, inputs, alone, layer):
    """Swapping the last token of a padded batch does what a plain hook does to each input alone."""
    with torch.no_grad():
        site = Site(Runner(network, inputs, None), layer, -1)
        site.check_unpatched()
        shift = site.activations.flip(0) - site.activations
        patched = site.patched(np.arange(len(alone)), shift)
        for row, single in enumerate(alone):

            def add(_, __, output, row=row):
                hidden = output if isinstance(output, torch.Tensor) else output[0]
                torch.testing.assert_close(hidden[0, -1], site.activations[row], atol=1e-4, rtol=0)
                hidden[0, -1] += shift[row]

            with network.get_submodule(layer).register_forward_hook(add):
                expected = network(**single).logits[0, -1]
            torch.testing.assert_close(patched[row], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_prompt_is_run_as_it_would_be_alone(side):
    prompts = prompts_of([3, 8, 5, 4])
    alone = [{"input_ids": prompt[None]} for prompt in prompts]
    assert_patched_as_a_hook_would(gpt2(), padded(prompts, side), alone, "transformer.h.0")


@pytest.mark.parametrize("layer", ["encoder", "encoder.block.0", "decoder.block.0"])
def test_an_encoder_and_a_decoder_each_have_their_own_padding(layer):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    network = tiny_transformer("T5ForConditionalGeneration", **sizes)
    questions, answers = prompts_of([3, 5, 2, 4]), prompts_of([5, 1, 3, 2])
    inputs = padded(questions, "right") | padded(answers, "right", "decoder_")
    alone = [
        {"input_ids": question[None], "decoder_input_ids": answer[None]}
        for question, answer in zip(questions, answers, strict=True)
    ]
    assert_patched_as_a_hook_would(network, inputs, alone, layer)


def test_left_padding_that_shifts_a_decoders_positions_is_refused():
    sizes = {
        f"{stack}_{what}": 2
        for stack in ("encoder", "decoder")
        for what in ("layers", "attention_heads", "ffn_dim")
    }
    network = tiny_transformer("BartForConditionalGeneration", d_model=8, init_std=0.5, **sizes)
    inputs = padded(prompts_of([3, 5]), "right") | padded(prompts_of([1, 4]), "left", "decoder_")
    with pytest.raises(hw.InputError, match="Pad on the right"):
        Runner(network, inputs, None)


class Wrapped(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, input_ids, attention_mask=None):
        return self.call(self.inner, input_ids, attention_mask)


def test_left_padding_that_cannot_be_corrected_is_refused():
    network = Wrapped(gpt2(), lambda model, ids, mask: model(ids, attention_mask=mask))
    with pytest.raises(hw.InputError, match="Pad on the right"):
        Runner(network, padded(prompts_of([3, 8, 5]), "left"), None)


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.filterwarnings("ignore:.*nested.tensor")
def test_pytorchs_encoder_is_patched_with_padding_in_either_layout(batch_first):
    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
    parts = nn.ModuleList([nn.Embedding(30, 8), nn.TransformerEncoder(block, 2)]).eval()

    def encode(parts, ids, _):
        hidden = parts[0](ids if batch_first else ids.T)
        hidden = parts[1](hidden, src_key_padding_mask=ids == 0)
        return hidden[:, 0] if batch_first else hidden[0]

    ids = padded(prompts_of([2, 3, 1]), "right")["input_ids"]
    site = Site(Runner(Wrapped(parts, encode), {"": ids}, None), "inner.1.layers.1", 0)
    site.check_unpatched()
    swapped = site.patched(np.arange(3), site.activations.flip(0) - site.activations)
    torch.testing.assert_close(swapped, encode(parts, ids, None).flip(0))
    assert torch.backends.mha.get_fastpath_enabled()


def test_two_tokens_are_not_taken_for_two_inputs():
    def either(hidden, x, _):
        tokens_first = hidden(torch.stack([(x >= 2).float(), 0.1 * x], dim=2).transpose(0, 1))
        return 8 * (tokens_first[:, :, 0].sum(dim=0) - 0.5)

    x = np.indices((4, 4)).reshape(2, -1).T
    macro = known.algorithm("AB", S="A >= 2", Y="S or B >= 2")
    values = {"A": x[:, 0], "B": x[:, 1]}
    result = align(Wrapped(nn.Identity(), either), x, macro, values, **AT_S | {"layer": "inner"})
    assert result.verdict == "exact"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda hidden, x, _: hidden(x) + torch.randn(x.shape), "does not repeat its own logits"),
        (lambda hidden, x, _: hidden(x) - x.mean(dim=0), "does not repeat its own logits"),
        (lambda hidden, x, _: hidden(x.flatten()).reshape(x.shape), "one axis counts the inputs"),
        (lambda hidden, x, _: hidden(x) @ torch.ones(3, 2), "itself fails on these inputs"),
    ],
)
def test_a_network_that_cannot_be_patched_faithfully_is_refused(call, message):
    _, x, values = known.planted(0, count=100)
    with pytest.raises(hw.InputError, match=message):
        align(Wrapped(nn.Identity(), call), x, known.PLANTED, values, **AT_S | {"layer": "inner"})


def test_a_module_inside_an_equation_runs_in_eval_mode_and_is_left_alone():
    norm = nn.BatchNorm1d(1, eps=1e-12).train()

    def through_norm(X):
        return norm(torch.tensor(X).float()[:, None])[:, 0].detach().numpy()

    model = hw.causal.SEM({"X": "normal(5, 2)", "Y": through_norm})
    drawn = model.sample(100, random_state=0)
    np.testing.assert_allclose(drawn.Y, drawn.X, rtol=1e-5)
    hw.causal.check(hw.causal.relabel(model, {}), n_samples=500)
    assert (norm.training, norm.running_mean.item()) == (True, 0)
