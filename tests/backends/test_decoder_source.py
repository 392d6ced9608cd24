"""The source of a decoder does not grow with its layers, and still gives the same tokens."""

import decoders
import helpers
import hub_models
import numpy as np
import pytest
import torch


def alternating(layers):
    """Its layers take a sliding window and a full mask in turns."""
    sizes = decoders.GROUPED | {"num_hidden_layers": layers, "head_dim": 4, "sliding_window": 3}
    return hub_models.make("Gemma2ForCausalLM", **sizes)


@pytest.mark.parametrize("target", ["torch", "keras"])
def test_layers_with_a_cache_and_two_masks_are_one_loop(target, tmp_path):
    model = alternating(3)
    built = helpers.build(model, target, tmp_path, kv_cache=True)
    assert decoders.decoded(built, 4) == decoders.generated(model, 4)
    assert built.source.count("past[2 * i]") == built.source.count("masks[i]") == 1
    assert "key_values_1" not in built.source and "3.40" not in built.source
    assert not built.report.custom_layers


def test_frequencies_are_no_parameter_and_survive_half_precision(tmp_path):
    model = decoders.windowed(sliding_window=None)
    net = decoders.loaded(helpers.build(model, "torch", tmp_path, kv_cache=True))
    assert not any("inv_freq" in name for name, _ in net.named_parameters())
    ids, far = torch.tensor([[5, 7]]), torch.tensor([[0, 30000]])
    cache = [torch.zeros(1, 2, 0, 4, dtype=torch.half)] * 4
    got = net.half()(ids, torch.ones_like(ids), far, *cache)[0].float()
    want = model(ids, position_ids=far, attention_mask=torch.ones_like(ids)).logits
    torch.testing.assert_close(got, want, rtol=0, atol=0.02 * want.abs().max().item())


@pytest.mark.parametrize("target", ["torch", "keras"])
def test_experts_are_routed_in_a_few_lines(target, tmp_path):
    sizes = decoders.GROUPED | {"num_hidden_layers": 1, "num_local_experts": 4}
    model = hub_models.make("MixtralForCausalLM", **sizes)
    built = helpers.build(model, target, tmp_path)
    got, want = built.runner()(hub_models.TEXT)[0][0], hub_models.results(model, hub_models.TEXT)
    np.testing.assert_allclose(got, want["logits"], atol=1e-4)
    calls = ["topk(2)", "bincount("] if target == "torch" else ["top_k("]
    assert all(call in built.source for call in [*calls, "grouped_linear("])
