"""Checkpoints that are stored in fewer than 16 bits."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import act
from act.models.loading import Tuning, load_model
from act.models.sharded import ShardedModel
from act.models.tree import Continuation
from tests.support import tiny


@pytest.mark.parametrize("sharding", [True, False])
def test_fp8_weights_keep_their_scales_on_a_gpu_that_has_fp8(sharding, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "fp8")
    weights, expected = load_file(folder / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scale.expand(*(n // 32 for n in weights[name].shape)).clone()
        expected[name] = weights[name].float() * scale
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    (folder / "config.json").write_text(json.dumps(config))
    # On any other hardware, this check expands the weights by itself.
    with patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        model = load_model(folder, "cpu", "fp32", Tuning(4), for_sharding=sharding)
    found = {k.replace(".base_layer", ""): w for k, w in model.causal_lm.named_parameters()}
    for name, weight in expected.items():
        torch.testing.assert_close(found[name].float(), weight)


@pytest.fixture(scope="module")
def four_bits(tiny_model, tmp_path_factory):
    pytest.importorskip("bitsandbytes")
    folder, form = tmp_path_factory.mktemp("nf4"), {"bnb_4bit_quant_type": "nf4"}
    config = BitsAndBytesConfig(load_in_4bit=True, **form)
    AutoModelForCausalLM.from_pretrained(tiny_model, quantization_config=config).save_pretrained(
        folder
    )
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_other_quantised_weights_are_not_sharded(four_bits):
    with pytest.raises(act.InputError, match="lose its scales"):
        ShardedModel(load_model(four_bits, "cpu", "fp32", Tuning(4), for_sharding=True))


@pytest.mark.parametrize("stored", [True, False])
def test_an_export_from_four_bits_is_the_whole_model_that_was_trained(
    stored, four_bits, tiny_model, toy_pairs, tmp_path, monkeypatch
):
    # With bf16 instructions, bitsandbytes offers to repack the weights for inference.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    settings = {"steps": 2, "learning_rate": 0.02, "dtype": "fp32", "load_in_4bit": not stored}
    base = four_bits if stored else tiny_model
    run = act.train("imitation", toy_pairs, tmp_path / "r", model=base, settings=settings)
    out = act.export(run, tmp_path / "out")
    assert not (out / "adapter_config.json").exists()
    assert "quantization_config" not in (out / "config.json").read_text()
    probe = Continuation((1, 40, 41), tuple(range(50, 60)))
    (trained,) = load_model(run / "model", "cpu", "fp32", in_4bit=not stored).score_all([probe], 99)
    exported = tiny.own_logprobs(AutoModelForCausalLM.from_pretrained(out), probe)
    torch.testing.assert_close(exported.float(), trained, atol=2e-3, rtol=0)
    gguf = pytest.importorskip("gguf")
    file = act.export(run, tmp_path / "gguf", settings={"format": "gguf"}) / "model.gguf"
    assert len(gguf.GGUFReader(file).tensors) == len(load_file(out / "model.safetensors"))
