"""An output gets every file that transformers' tokenizers and processors open by name."""

import re
import shutil
from pathlib import Path

import transformers
from transformers import tokenization_utils_base, utils
from transformers.utils import hub

from harness import SAMPLE

DECLARATION = re.compile(r"vocab_files_names\b[^=\n]*=\s*\{[^}]*\}", re.IGNORECASE)
FILE_NAME = re.compile(r'"([\w.-]+\.\w+)"')
SETTINGS = [
    utils.AUDIO_TOKENIZER_NAME,
    utils.FEATURE_EXTRACTOR_NAME,
    utils.GENERATION_CONFIG_NAME,
    utils.IMAGE_PROCESSOR_NAME,
    utils.PROCESSOR_NAME,
    utils.VIDEO_PROCESSOR_NAME,
    hub.CHAT_TEMPLATE_FILE,
    hub.LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
    f"{hub.CHAT_TEMPLATE_DIR}/tools.jinja",
    tokenization_utils_base.ADDED_TOKENS_FILE,
    tokenization_utils_base.SPECIAL_TOKENS_MAP_FILE,
]


def vocabulary_names():
    """Read them from the source, since importing some tokenizers needs further packages."""
    modules = Path(transformers.__file__).parent.rglob("tokenization_*.py")
    declarations = (
        found for module in modules for found in DECLARATION.findall(module.read_text())
    )
    return {name for declaration in declarations for name in FILE_NAME.findall(declaration)}


def test_the_allow_list_has_the_names_in_transformers(requant, tmp_path):
    names = vocabulary_names() | set(SETTINGS)
    assert {"merges.txt", "spiece.model"} <= names
    source, output = shutil.copytree(SAMPLE, tmp_path / "source"), tmp_path / "out"
    for path in (source / name for name in names):
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text("{}")
    requant("convert", source, output, "--to", "bf16", "--validate", "weights")
    assert [name for name in names if not (output / name).exists()] == []
