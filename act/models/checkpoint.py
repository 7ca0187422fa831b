"""Reads a checkpoint's weights in a form that can be trained."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    BitsAndBytesConfig,
    FineGrainedFP8Config,
    Mxfp4Config,
)

from act.runtime.console import notice
from act.runtime.extras import require_extra


def read_checkpoint(
    name: str, dtype: Any, device: torch.device, in_4bit: torch.dtype | None, whole: bool
) -> Any:
    """Loads a transformers model, dequantising MXFP4 and FP8 weights so that it can be trained.

    With `whole`, a multimodal model keeps its vision and audio encoders, so that its layers have
    the names that servers expect.
    """
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    multimodal = config.get_text_config() is not config
    multimodal &= type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    keeps_towers = multimodal and (whole or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING)
    options: dict[str, Any] = {}
    stored = getattr(config, "quantization_config", None) or {}
    if stored.get("quant_method") == "mxfp4":
        # Its kernels have no backward pass.
        options["quantization_config"] = Mxfp4Config(dequantize=True)
    elif in_4bit:
        options["quantization_config"] = _four_bits(in_4bit)
    elif stored.get("quant_method") == "fp8":
        # A layer whose FP8 weight has been cast, as FSDP does, ignores its scales.
        kept = stored.get("modules_to_not_convert")
        options["quantization_config"] = FineGrainedFP8Config(
            dequantize=True, modules_to_not_convert=kept
        )
    kind: Any = AutoModelForImageTextToText if keeps_towers else AutoModelForCausalLM
    module, report = kind.from_pretrained(
        name,
        dtype=dtype,
        device_map={"": device},
        trust_remote_code=False,
        output_loading_info=True,
        # On a GPU, transformers would swap in kernels from the Hub that may have no gradient.
        use_kernels=False,
        **options,
    )
    if report["missing_keys"]:
        raise ValueError(f"its files lack the weight {min(report['missing_keys'])}")
    for layer in module.modules():
        # On such a CPU, bitsandbytes would repack the weights in a form that has no gradient.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False
    if in_4bit:
        _note_experts(module)
    return module


def adapts_whole(adapter: Path) -> bool:
    """Whether an adapter was trained on a full multimodal model, and not its text model alone."""
    if not (weights := adapter / "adapter_model.safetensors").is_file():
        return True
    with safe_open(weights, "pt") as file:
        return any("language_model" in key for key in file.keys())  # noqa: SIM118


def text_decoder(module: Any) -> Any:
    """Returns the part of a transformers model that turns tokens into hidden states."""
    is_multimodal = module.config.get_text_config() is not module.config
    return module.get_decoder() if is_multimodal else module.base_model


def _four_bits(dtype: torch.dtype) -> Any:
    require_extra("4bit", "load_in_4bit")
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def _note_experts(module: Any) -> None:
    experts = [w for name, w in module.named_parameters() if "experts" in name and w.dim() == 3]
    if experts:
        share = sum(weight.numel() for weight in experts) / module.num_parameters()
        notice(
            f"load_in_4bit cannot shrink this model's experts, which are {share:.0%} of it. To fit "
            "it, remove that setting and spread it over GPUs with torchrun."
        )


def is_mixture(module: Any) -> bool:
    return any(hasattr(part, "experts") for part in module.modules())
