"""Writes target/architecture/table.jsonl from the installed transformers, on the meta device."""

import gc
import json
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from transformers import AutoConfig, AutoModel, PreTrainedModel
from transformers.initialization import no_init_weights
from transformers.models.auto import configuration_auto, modeling_auto

from architectures import tiny_config

from . import renames
from .modules import KINDS, Layout, Node, add_layout, init_needs_weights, output_layer
from .source_code import possible_children

# The auto classes with which one model builds another from a sub-config.
AUTO_CLASSES = {
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
BUILD_TOWER = AutoModel.from_config


def as_list(names: str | tuple[str, ...]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def classes_of(model_type: str) -> list[Any]:
    """Return the classes that can load a model type, with any head or none."""
    tables = [table for name, table in vars(modeling_auto).items() if name.endswith("_NAMES")]
    tables.remove(configuration_auto.CONFIG_MAPPING_NAMES)
    names = {name for table in tables for name in as_list(table.get(model_type, ()))}
    config = configuration_auto.CONFIG_MAPPING[model_type]
    package = sys.modules[config.__module__.rpartition(".")[0]]
    classes = {getattr(transformers, name, None) for name in names}
    for name, file in package._class_to_module.items():
        if file.startswith("modeling_") and name != file and "PreTrained" not in name:
            kind = getattr(package, name)
            classes |= {kind} if getattr(kind, "config_class", None) is config else set()
    models = [
        kind for kind in classes if isinstance(kind, type) and issubclass(kind, PreTrainedModel)
    ]
    return sorted(models, key=lambda kind: kind.__name__)


def build_tower_or_nothing(config: Any, **options: Any) -> Any:
    """A tower that needs another library, such as timm, is left out. Its matrices stay dense."""
    try:
        return BUILD_TOWER(config, **options)
    except ImportError:
        return torch.nn.Module()


def build(kind: Any, make_config: Callable[[str], Any], model_type: str) -> Any:
    """Return None if the config does not suit the class."""
    try:
        with (
            torch.device("meta"),
            no_init_weights(),
            mock.patch.object(AutoModel, "from_config", build_tower_or_nothing),
        ):
            return kind._from_config(make_config(model_type))
    except Exception:
        return None


class Table:
    def __init__(self) -> None:
        self.types: dict[str, list[str]] = {}
        self.layouts: dict[str, Layout] = defaultdict(Layout)
        self.classes: dict[str, dict[str, Any]] = {}
        self.visited: set[tuple[type, bool]] = set()

    def add_type(self, model_type: str) -> None:
        built = []
        for kind in classes_of(model_type):
            # Only the full depth has every kind of block. A head needs no more than a tiny model.
            tiny = build(kind, tiny_config, model_type)
            needs_depth = tiny is None or "For" not in kind.__name__
            full = build(kind, AutoConfig.for_model, model_type) if needs_depth else None
            for model, is_full in (tiny, False), (full, True):
                if model is not None:
                    self.add_model(model, is_full)
                    built.append(kind.__name__)
        if built:
            self.types[model_type] = list(dict.fromkeys(built))

    def add_model(self, model: Any, is_full: bool) -> None:
        if (type(model), is_full) in self.visited:
            return
        self.visited.add((type(model), is_full))
        name, layout = type(model).__name__, Layout()
        layout.kinds = self.layouts[name].kinds
        add_layout(layout, model)
        entry = self.classes.setdefault(name, {"class": name, "nested": {}})
        entry["prefix"] = model.base_model_prefix
        entry["output"] = output_layer(model)
        entry["renames"] = renames.renames_key(model)
        entry["float32"] = sorted(model._keep_in_fp32_modules_strict or ())
        if "init_needs_weights" not in entry:
            with torch.device("meta"), no_init_weights():
                entry["init_needs_weights"] = init_needs_weights(model, layout)
        for node in layout.nested:
            if node.module is not None:
                entry["nested"][node.path] = describe_nested(node, model)
                self.add_model(node.module, is_full)
            else:
                entry["nested"].setdefault(node.path, describe_nested(node, model))

    def lines(self) -> Iterator[dict[str, Any]]:
        for model_type, classes in sorted(self.types.items()):
            tables = AUTO_CLASSES.items()
            auto = {
                name: as_list(table[model_type])[0] for name, table in tables if model_type in table
            }
            yield {"type": model_type, "classes": classes, "auto": auto}
        for name, entry in sorted(self.classes.items()):
            kinds = self.layouts[name].kinds
            modules = {
                kind: sorted(path for path in kinds if kinds[path] == kind) for kind in KINDS
            }
            yield entry | {"modules": without_empty(modules)}
        for key in sorted({entry["renames"] for entry in self.classes.values()} - {""}):
            yield {"renames": key, "rules": renames.export(key)}


def describe_nested(node: Node, parent: Any) -> dict[str, Any]:
    """Where an auto class builds a model, the sub-config's model type decides its class."""
    name = node.kind.__name__
    is_auto = name in AUTO_CLASSES
    described = {
        "class": "" if is_auto else name,
        "config": node.config_key,
        "tower": node.in_tower,
    }
    if is_auto:
        described["auto"] = name
    elif node.module is not None and node.config_key and not is_named_by(type(parent), node):
        model_type = node.module.config.model_type
        tables = AUTO_CLASSES.items()
        builders = (auto for auto, table in tables if name in as_list(table.get(model_type, ())))
        described["auto"] = next(builders, "")
    return without_empty(described)


def is_named_by(kind: type, node: Node) -> bool:
    return any(child.kind is node.kind for child in possible_children(kind))


def without_empty(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value}


def main(output: Path, model_types: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    # Most of what is allocated is imported code, which no collection frees.
    gc.set_threshold(1_000_000)
    table = Table()
    for model_type in model_types:
        try:
            table.add_type(model_type)
        except ImportError:
            continue  # it needs a library that is not installed
    lines = [{"transformers": transformers.__version__}, *map(without_empty, table.lines())]
    output.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    print("Not built:", *(name for name in model_types if name not in table.types))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or sorted(configuration_auto.CONFIG_MAPPING_NAMES))
