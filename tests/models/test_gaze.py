"""The gaze network and its ablation variants."""

import itertools

import pytest
import torch
from torch import nn

import glc
from glc.errors import GlcError
from glc.models import Decoder, Stage
from tests.golden import seeded
from tests.helpers.common import make_tiny_config

GLOBAL_EMBEDDINGS = ["max_input", "max_tokens", "conv_input", "conv_tokens"]
VARIANTS = [
    ("none", "none"),
    ("none", "self_attention"),
    *itertools.product(GLOBAL_EMBEDDINGS, ["none", "self_attention", "glc"]),
]


def build_tiny_model(*overrides):
    return glc.build_model(make_tiny_config("", "unused", *overrides))


def test_decoder_upsamples_by_its_strides():
    decoder = Decoder(16, [8, 8], heads=[2, 1], strides=[(1, 4, 4), (2, 1, 3)], kv_strides=[1, 2])
    stage = Stage(torch.randn(2, 1 + 3 * 2 * 5, 16), (3, 2, 5))
    assert decoder([stage]).shape == (2, 6, 8, 60)


def test_activation_checkpointing_gives_identical_gradients(cpu_backend):
    gradients = []
    for is_enabled in (False, True):
        torch.manual_seed(0)
        model = build_tiny_model("MODEL.ACT_CHECKPOINT", is_enabled, "MVIT.DROPPATH_RATE", 0.5)
        assert model.decoder.blocks[0].grad_checkpointing == is_enabled
        model(torch.rand(4, 3, 4, 32, 32))[..., 0].sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_network_calls_every_layer_as_standard_module():
    model = build_tiny_model()
    layers = {module for module in model.modules() if not list(module.children())}
    called_layers = set()
    for layer in layers:
        layer.register_forward_hook(lambda layer, *_: called_layers.add(layer))
    model(torch.rand(2, 3, 4, 32, 32))
    assert called_layers == layers
    assert all(type(layer).__module__.startswith("torch") for layer in layers)


def test_peft_lora_gets_gradients_and_merges_in_every_linear_layer(cpu_backend):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model = build_tiny_model().eval()
    video = torch.rand(2, 3, 4, 32, 32)
    linear_names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    base_output = model(video).detach()

    lora_config = LoraConfig(target_modules=linear_names, init_lora_weights=False)
    lora_model = get_peft_model(model, lora_config)
    output = lora_model(video)
    (output * torch.rand_like(output)).sum().backward()

    adapters = [parameter for name, parameter in lora_model.named_parameters() if "lora_" in name]
    assert len(adapters) == 2 * len(linear_names)
    assert all(adapter.grad.abs().max() > 0 for adapter in adapters)
    assert (output - base_output).abs().max() > 0.01
    torch.testing.assert_close(lora_model.merge_and_unload()(video), output, atol=1e-4, rtol=0)


def test_gpu_training_step_dispatches_at_most_1700_operations():
    from benchmarks.operations import count_operations

    glc_counts = count_operations("glc")
    plain_counts = count_operations("plain")
    assert 1000 < plain_counts.total() < 1700
    assert glc_counts.total() <= 1700
    assert glc_counts["convolution"] == plain_counts["convolution"]


@pytest.mark.parametrize(("embedding", "fusion"), VARIANTS)
def test_variant_output_is_normalized_and_independent_of_batch(embedding, fusion):
    model = build_tiny_model("MVIT.GLOBAL_EMBED", embedding, "MVIT.FUSION", fusion).eval()
    video = torch.randint(256, (3, 3, 4, 32, 32)).byte()
    with torch.no_grad():
        log_probabilities = model(video)
        torch.testing.assert_close(log_probabilities.exp().sum((2, 3)), torch.ones(3, 4))
        torch.testing.assert_close(model(video[1:2] / 255), log_probabilities[1:2])


@pytest.mark.parametrize("embedding", GLOBAL_EMBEDDINGS)
def test_network_accepts_only_multiples_of_its_stride(embedding):
    model = build_tiny_model("MVIT.GLOBAL_EMBED", embedding)
    assert model(torch.rand(2, 3, 6, 56, 104)).shape == (2, 6, 14, 26)
    with pytest.raises(GlcError, match=r"T even and H and W multiples of 8"):
        model(torch.rand(1, 3, 6, 56, 60))


@pytest.mark.parametrize("is_training", [False, True])
def test_network_compiles_as_one_graph(is_training):
    model = build_tiny_model().train(is_training)
    video = torch.rand(2, 3, 4, 32, 32)
    with torch.set_grad_enabled(is_training):
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        torch.testing.assert_close(compiled(video), model(video))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bfloat16_output_is_close_to_float32(device, request):
    if device == "cpu":  # bfloat16 is slow on most CPUs
        model = build_tiny_model().eval()
        video = torch.rand(2, 3, 4, 32, 32)
    else:
        model = glc.load(request.getfixturevalue("released_weights_path")).cuda()
        video = seeded.make_clip(0).cuda()
    with torch.no_grad():
        expected = model(video)
        with torch.autocast(device, torch.bfloat16):
            actual = model(video)
    assert actual.dtype == torch.float32
    assert 0 < (expected.exp() - actual.exp()).abs().sum((2, 3)).max() < 0.1
