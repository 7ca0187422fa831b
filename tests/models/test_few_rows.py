import pytest
import torch

from act.models.few_rows import suit_few_rows


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(), (1,), (4,), (3, 5), (1, 48), (49,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_layer_gives_the_same_values_at_any_number_of_rows(shape, bias, dtype):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(7, 11, bias, dtype=dtype), torch.randn(*shape, 7, dtype=dtype)
    layer.requires_grad_(False)
    expected, model = layer(inputs), torch.nn.Sequential(layer)
    suit_few_rows(model, torch.device("cpu"), dtype)
    torch.testing.assert_close(model(inputs), expected, check_stride=True)
    assert model[0].weight is layer.weight


@pytest.mark.parametrize("shape", [(), (1,), (8,), (3, 5), (64,), (2, 65)])
def test_float32_through_onednn_agrees_with_float64_and_keeps_gradients(shape, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "AMD EPYC"})
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(256, 300).requires_grad_(False), torch.randn(*shape, 256)
    expected = inputs.double() @ layer.weight.double().T + layer.bias.double()
    model = torch.nn.Sequential(layer)
    suit_few_rows(model, torch.device("cpu"), torch.float32)
    with torch.no_grad(), torch.profiler.profile() as profile:
        torch.testing.assert_close(model(inputs), expected.float())
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}
    model(inputs.requires_grad_()).sum().backward()
    torch.testing.assert_close(inputs.grad, layer.weight.sum(0).expand_as(inputs))
