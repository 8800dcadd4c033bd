"""Configs of small models, on which our logits and gradients are compared with transformers'.

Each module has a dictionary CASES, whose values are laid over goldens.llama.SMALL.
"""

import importlib
import pkgutil
from typing import Any

CASES_BY_MODULE: dict[str, dict[str, dict[str, Any]]] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").CASES
    for module in pkgutil.iter_modules(__path__)
}
CASES = {name: case for cases in CASES_BY_MODULE.values() for name, case in cases.items()}
