"""Sorts the modules of a built model into the kinds of target/architecture."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.integrations.moe import _default_apply_gate
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.quantizers.quantizers_utils import should_convert_module

from .source_code import directly_read, possible_children

# Where configs give one path several kinds, the earliest counts.
KINDS = [
    "tied",
    "float32",
    "read",
    "router",
    "subclass",
    "tower",
    "head",
    "embedding",
    "replaced_experts",
    "custom_experts",
    "experts",
    "conv1d",
    "linear",
]
INDEX = re.compile(r"(?<![^.])(expert_)?\d+(?![^.])")
TEXT_CONFIGS = {"text_config", "language_config", "llm_config", "thinker_config", "vlm_config"}
TOWER_CONFIG = re.compile(r"vision|visual|image|audio|speech|backbone|codec|vq_|vocoder|perceiver")
# Lists of these are numbered as blocks are.
LIST_OF_HEADS = re.compile(r"head|embed|project|classifier|predict")


@dataclass(frozen=True)
class Node:
    """A module of a model, or one that the model would have under another config."""

    path: str
    kind: Any
    # This is None for a module that was not built.
    module: Any
    config_key: str = ""
    in_tower: bool = False
    is_router: bool = False
    # These match the paths of the layers whose weights the modules above this one read.
    read: tuple[str, ...] = ()

    @property
    def is_model(self) -> bool:
        return issubclass(self.kind, PreTrainedModel) or not issubclass(self.kind, nn.Module)

    @property
    def is_linear(self) -> bool:
        return issubclass(self.kind, nn.Linear | Conv1D)


@dataclass
class Layout:
    """What one model class holds itself, and the models that are nested in it."""

    kinds: dict[str, str] = field(default_factory=dict)
    nested: list[Node] = field(default_factory=list)

    def add(self, path: str, kind: str) -> None:
        self.kinds[path] = min(kind, self.kinds.get(path, kind), key=KINDS.index)


def generic(path: str) -> str:
    return INDEX.sub("#", path)


def key_of(wanted: Any, config: Any) -> str:
    """Return the dotted key under which a config holds another, or ""."""
    for key in config.sub_configs:
        if (sub_config := getattr(config, key, None)) is wanted:
            return str(key)
        if isinstance(sub_config, PreTrainedConfig) and (rest := key_of(wanted, sub_config)):
            return f"{key}.{rest}"
    return ""


def distinct_children(parent: Any) -> list[tuple[str, Any]]:
    """Return a module's children, with only one of the blocks that are built alike."""
    children = [(name, child) for name, child in parent._modules.items() if child is not None]
    if not isinstance(parent, nn.ModuleList):
        return children
    return list(
        {tuple(map(type, child.modules())): (name, child) for name, child in children}.values()
    )


def children_of(node: Node, config: Any) -> Iterator[tuple[str, Any, Any, str]]:
    """Yield the name, class, module and config key of each child, built or not."""
    declared = possible_children(node.kind)
    built = set()
    for name, module in distinct_children(node.module) if node.module is not None else []:
        items = module if isinstance(module, nn.ModuleList | nn.Sequential) else []
        built |= {(name, type(module)), *((f"{name}.#", type(item)) for item in items)}
        own_config = getattr(module, "config", None)
        key = key_of(own_config, config) if isinstance(own_config, PreTrainedConfig) else ""
        key = key or next((child.config_key for child in declared if child.path == name), "")
        yield generic(name), type(module), module, key
    built_names = {name for name, _ in built}
    for child in declared:
        is_auto = not issubclass(child.kind, nn.Module)
        if (child.path, child.kind) not in built and not (is_auto and child.path in built_names):
            yield child.path, child.kind, None, child.config_key


def walk(node: Node, config: Any, above: tuple[Any, ...] = ()) -> Iterator[Node]:
    """Yield the modules under one, down to the nested models."""
    prefix = f"{node.path}." if node.path else ""
    read = node.read + tuple(re.escape(prefix) + path for path in directly_read(node.kind))
    children = list(children_of(node, config))
    has_experts = any("expert" in name for name, *_ in children)
    for name, kind, module, key in children:
        if module is None and kind in above:
            continue
        routes = "router" in name or (has_experts and name in ("gate", "shared_expert_gate"))
        in_tower = is_tower(key, config) if key else node.in_tower
        child = Node(prefix + name, kind, module, key, in_tower, node.is_router or routes, read)
        yield child
        if not child.is_model:
            yield from walk(child, config, (*above, kind))


def has_language_model(config: Any) -> bool:
    return not TEXT_CONFIGS.isdisjoint(config.sub_configs)


def is_tower(key: str, config: Any) -> bool:
    """Say whether a sub-config describes a model that feeds the main one, or follows it."""
    if has_language_model(config):
        return not TEXT_CONFIGS.issuperset(key.split("."))
    return bool(TOWER_CONFIG.search(key))


def is_in_block(path: str) -> bool:
    stack, index, rest = path.partition("#")
    return bool(index and rest) and not LIST_OF_HEADS.search(stack)


def fits_fp8_experts(node: Node, config: Any) -> bool:
    """Say whether FP8Experts, which replaces the module under block FP8, computes the same."""
    experts = node.module
    if experts is None:
        return getattr(node.kind, "_apply_gate", None) is _default_apply_gate
    config = getattr(experts, "config", config.get_text_config())
    has_usual_gate = getattr(node.kind, "_apply_gate", None) is _default_apply_gate
    if not has_usual_gate and not hasattr(config, "swiglu_limit"):
        return False
    try:
        with torch.device("meta"):
            twin = FP8Experts(config, (128, 128), has_gate=getattr(experts, "has_gate", True))
    except (AttributeError, KeyError, TypeError):
        return False
    shapes = {name: weight.shape for name, weight in twin.named_parameters()}
    return all(shapes.get(name) == weight.shape for name, weight in experts.named_parameters())


class Rules:
    """The reasons that one model gives for keeping a linear layer dense, wherever it is nested."""

    def __init__(self, model: Any) -> None:
        ties = getattr(model, "all_tied_weights_keys", {})
        self.tied = {generic(name).removesuffix(".weight") for name in [*ties, *ties.values()]}
        self.float32 = [*(model._keep_in_fp32_modules or ())]
        self.strict = model._keep_in_fp32_modules_strict or ()

    def reason(self, path: str, read: tuple[str, ...]) -> str | None:
        if path in self.tied:
            return "tied"
        is_strict = any(re.search(pattern, f"{path}.weight") for pattern in self.strict)
        if is_strict or not should_convert_module(path, self.float32):
            return "float32"
        return "read" if any(re.fullmatch(pattern, path) for pattern in read) else None


def kind_of(node: Node, rules: Rules, config: Any) -> str | None:
    if issubclass(node.kind, nn.Embedding):
        return "embedding"
    if node.path.endswith(".experts") and not issubclass(node.kind, nn.ModuleList | nn.ModuleDict):
        if node.kind.__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION:
            return "replaced_experts"
        if node.in_tower:
            return "tower"
        return "experts" if fits_fp8_experts(node, config) else "custom_experts"
    if not node.is_linear:
        return None
    if not is_in_block(node.path):
        return "head"
    if reason := rules.reason(node.path, node.read):
        return reason
    if node.is_router:
        return "router"
    if node.in_tower:
        return "tower"
    if issubclass(node.kind, Conv1D):
        return "conv1d"
    return "linear" if node.kind is nn.Linear else "subclass"


def add_layout(layout: Layout, model: Any) -> None:
    """Add the modules of a built model to the layout of its class."""
    config, rules = model.config, Rules(model)
    root = Node("", type(model), model, in_tower=has_language_model(config))
    for node in walk(root, config):
        if not node.is_model:
            if kind := kind_of(node, rules, config):
                layout.add(node.path, kind)
            continue
        # A nested model that gets the whole config tells its own towers apart.
        layout.nested.append(node if node.config_key else replace(node, in_tower=False))
        if node.module is not None:
            add_overrides(layout, node, rules)


def add_overrides(layout: Layout, nested: Node, rules: Rules) -> None:
    """Add the layers of a nested model that only the model around it keeps dense."""
    own_rules = Rules(nested.module)
    modules = nested.module.named_modules(remove_duplicate=False)
    for inner in {generic(name) for name, module in modules if isinstance(module, nn.Linear)}:
        path = f"{nested.path}.{inner}"
        reason = rules.reason(path, nested.read)
        if reason and is_in_block(inner) and not own_rules.reason(inner, ()):
            layout.add(path, reason)


@torch.no_grad()
def init_needs_weights(model: Any, layout: Layout) -> bool:
    """Say whether _init_weights fails on packed layers, which have no attribute named weight."""
    root = Node("", type(model), model)
    nodes = [node for node in walk(root, model.config) if node.module is not None]
    linears = (node for node in nodes if node.kind is nn.Linear)
    packed = {node.module for node in linears if layout.kinds[node.path] == "linear"}
    weights = {layer: layer._parameters.pop("weight") for layer in packed}
    try:
        for node in nodes:
            if not node.is_model and not packed.isdisjoint(node.module.modules()):
                model._init_weights(node.module)
    except AttributeError as error:
        return "weight" in str(error)
    finally:
        for layer, weight in weights.items():
            layer._parameters["weight"] = weight
    return False


def output_layer(model: Any) -> str:
    """Return the path of the head that a checkpoint leaves out if it is tied, or ""."""
    try:
        head = model.get_output_embeddings()
    except (AttributeError, NotImplementedError):
        return ""
    paths = (path for path, module in model.named_modules() if module is head)
    return next(paths, "") if isinstance(head, nn.Linear) else ""
