"""Exports the rules by which transformers renames stored tensors as it loads them."""

import re
from typing import Any

from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import GroupWeightRename, MergeModulelist, WeightConverter


def renames_key(model: Any) -> str:
    """Return the class name or model type under which a model's rules are registered, or ""."""
    names = type(model).__name__, model.config.model_type
    return next((name for name in names if name and get_checkpoint_conversion_mapping(name)), "")


def export(key: str) -> list[dict[str, Any]]:
    return [export_rule(rule) for rule in get_checkpoint_conversion_mapping(key)]


def export_rule(rule: Any) -> dict[str, Any]:
    """Give a rule's expressions as the loader compiles them, in the order that it tries them."""
    branches = re.split(r"\|?\(\?P<g(\d+)>", rule.compiled_sources.pattern)[1:]
    order, patterns = map(int, branches[0::2]), branches[1::2]
    exported = {"from": [pattern.removesuffix(")") for pattern in patterns]}
    if isinstance(rule, GroupWeightRename):
        return exported | {"to": [rule.target_patterns[i] for i in order], "action": "pairwise"}
    if not isinstance(rule, WeightConverter):
        return exported | {"to": rule.target_patterns}
    stacks = isinstance(rule.operations[0], MergeModulelist)
    return exported | {"to": rule.target_patterns, "action": "stack" if stacks else "regroup"}
