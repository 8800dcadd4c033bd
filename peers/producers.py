"""Quantizes a model with a tool that patches transformers, and so needs a process of its own.

Usage: producers.py gptqmodel|modelopt|auto_round SOURCE FOLDER. Each subfolder of FOLDER gets a
checkpoint, and beside it NAME.expected, a safetensors file of the weights as the tool decodes them.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from harness import Tensors, load_exactly, read_config, read_tensors, write_checkpoint

GROUP = 64


def is_linear(name: str) -> bool:
    return name.endswith("_proj.weight")


def as_linear(weight: torch.Tensor) -> torch.nn.Linear:
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight, requires_grad=False)
    return linear


def round_groups(weight: torch.Tensor, groups: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the weight on a 4-bit grid, with F16 scales and zero points [outputs, groups]."""
    grouped = weight.float()[:, groups.argsort(stable=True)].unflatten(1, (-1, GROUP))
    low, high = grouped.amin(-1).clamp(max=0), grouped.amax(-1).clamp(min=0)
    scales = ((high - low) / 15).half().float()
    zeros = (-low / scales).round()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 15)
    return (codes - zeros[:, groups]) * scales[:, groups], scales, zeros


def gptqmodel(source: Path, folder: Path) -> None:
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear  # type: ignore[import-not-found]
    from gptqmodel.utils import model as conversions  # type: ignore[import-not-found]

    for layout, in_order in (("gptq", False), ("gptq_v2", True)):
        stored, expected = read_tensors(source), {}
        for name in filter(is_linear, list(stored)):
            weight = stored.pop(name)
            outputs, inputs = weight.shape
            groups = (torch.arange(inputs) if in_order else torch.randperm(inputs)) // GROUP
            rounded, scales, zeros = round_groups(weight, groups)
            layer = TorchLinear(4, GROUP, False, not in_order, inputs, outputs)
            layer.pack_original(as_linear(rounded), scales, zeros, groups.int())
            layer.post_init()
            expected[name] = layer.dequantize_weight().T.contiguous()
            if layout == "gptq":
                settings = SimpleNamespace(bits=4, pack_dtype=torch.int32)
                conversions.convert_gptq_v2_to_v1_format_module(layer, settings)
            for part in ("qweight", "qzeros", "scales", "g_idx"):
                stored[name.removesuffix("weight") + part] = getattr(layer, part).contiguous()
        quantization = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False}
        quantization |= {"desc_act": not in_order, "checkpoint_format": layout}
        config = read_config(source) | {"dtype": "float16", "quantization_config": quantization}
        write_checkpoint(folder / layout, stored, config)
        save_file(expected, folder / f"{layout}.expected")


def modelopt(source: Path, folder: Path) -> None:
    from modelopt.torch import export, quantization  # type: ignore[import-not-found]

    for name, recipe in {
        "tensor": quantization.FP8_DEFAULT_CFG,
        "channel": quantization.FP8_PER_CHANNEL_PER_TOKEN_CFG,
        "block": quantization.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG,
    }.items():
        model = load_exactly(source)
        quantization.quantize(model, recipe, lambda model: model(torch.arange(32)[None]))
        export.export_hf_checkpoint(model, export_dir=folder / name)
        stored, expected = read_tensors(folder / name), Tensors()
        for weight in filter(is_linear, stored):
            codes, scale = stored[weight].float(), stored[weight + "_scale"]
            if name == "block":
                codes = codes.view(len(scale), 128, -1, 128)
            scale = scale[:, None] if name == "channel" else scale
            expected[weight] = (codes * scale).bfloat16().view(stored[weight].shape)
        save_file(expected, folder / f"{name}.expected")


def auto_round(source: Path, folder: Path) -> None:
    from auto_round import AutoRound

    def quantizer(symmetric: bool) -> AutoRound:
        own_settings = {
            "mlp.down_proj": {"bits": 4, "group_size": 32},
            "self_attn.o_proj": {"bits": 16},
        }
        return AutoRound(
            load_exactly(source),
            AutoTokenizer.from_pretrained(source),
            scheme="W4A16",
            sym=symmetric,
            layer_config={f"model.layers.0.{name}": own for name, own in own_settings.items()},
            iters=0,
            disable_opt_rtn=True,
            device_map="cpu",
        )

    for name, symmetric, packing in (
        ("default", True, "auto_round"),
        ("asymmetric", False, "auto_round"),
        ("gptqmodel", False, "auto_round:gptqmodel"),
        ("dynamic", True, "auto_gptq"),
    ):
        # A model that is not saved holds its rounded weights as floats.
        rounded = quantizer(symmetric).quantize()[0].state_dict()
        save_file({n: rounded[n] for n in filter(is_linear, rounded)}, folder / f"{name}.expected")
        quantizer(symmetric).quantize_and_save(str(folder / "saved" / name), format=packing)
        next((folder / "saved" / name).rglob("config.json")).parent.rename(folder / name)


if __name__ == "__main__":
    torch.manual_seed(0)
    tools = {"gptqmodel": gptqmodel, "modelopt": modelopt, "auto_round": auto_round}
    tools[sys.argv[1]](*map(Path, sys.argv[2:]))
