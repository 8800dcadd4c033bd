"""Texts and prompts that took no part in choosing any setting."""

import gzip
import random
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoTokenizer

from bench import texts
from harness import load_exactly

PROMPT_BATCH = 40
# Ways to ask about an English sentence, a German one, a line of code and two numbers.
WORDINGS = [
    ("Say this in fewer words: {}.", "Translate into English: {}.",
     "What does this line of Python do? {}", "What is {} plus {}?"),
    ("{}.\nWhat is that about?", "Was bedeutet das? {}.", "Explain: {}", "Add {} and {}."),
    ("Rewrite for a child: {}.", "{}.\nWhich language is that?", "{}\nFind a bug.", "{} + {} ="),
    ("Write a title for: {}.", "Fasse zusammen: {}.", "Comment on {}", "Is {} more than {}?"),
    ("Ask a question about: {}.", "List the nouns: {}.", "Port to C: {}", "Count from {} to {}."),
    ("Continue: {}", "In French, please: {}.", "Name the variables in {}", "Multiply {} by {}."),
]  # fmt: skip


def debian_history(language: str) -> str:
    """Return "A Brief History of Debian", from the Debian package, a paragraph to a line."""
    folder = texts.CACHE / "debian-history"
    book = folder / f"usr/share/doc/debian-history/docs/project-history.{language}.txt.gz"
    if not book.exists():
        folder.mkdir(parents=True, exist_ok=True)
        script = "apt-get download -qq debian-history && dpkg-deb --extract *.deb ."
        subprocess.run(["sh", "-c", script], cwd=folder, check=True)
    blocks = re.split(r"\n\s*\n", gzip.decompress(book.read_bytes()).decode())
    paragraphs = [" ".join(block.split()) for block in blocks]
    return "\n".join(p for p in paragraphs if len(p) > 200 and "----" not in p)


def prompts(count: int, wordings: int = 1) -> list[str]:
    """Return seeded questions about sentences, lines of code and numbers."""
    draw = random.Random(0)

    def sentences(language: str) -> list[str]:
        return [s for s in re.split(r"\. |\n", debian_history(language)) if 60 < len(s) < 160]

    english, german = sentences("en"), sentences("de")
    lines = [
        line.strip() for line in texts.code().splitlines() if re.search(r" = \w+\(.+\)$", line)
    ]
    subjects: list[Callable[[], list[object]]] = [
        lambda: [draw.choice(english)],
        lambda: [draw.choice(german)],
        lambda: [draw.choice(lines)],
        lambda: [draw.randrange(11, 99), draw.randrange(11, 99)],
    ]
    places = (divmod(i, len(subjects)) for i in range(count))
    return [WORDINGS[turn % wordings][kind].format(*subjects[kind]()) for turn, kind in places]


def as_chat(source: Path, questions: list[str]) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(source)
    chats = [[{"role": "user", "content": question}] for question in questions]
    return list(tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True))


@torch.no_grad()
def answers(model: Path, chats: list[str], tokens: int) -> list[str]:
    """Return a model's greedy answers, cut at so many tokens."""
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    loaded, found = load_exactly(model, dtype=torch.bfloat16), []
    for first in range(0, len(chats), PROMPT_BATCH):
        batch = tokenizer(chats[first : first + PROMPT_BATCH], padding=True, return_tensors="pt")
        ids = loaded.generate(**batch, max_new_tokens=tokens, do_sample=False)
        found += tokenizer.batch_decode(
            ids[:, batch.input_ids.shape[1] :], skip_special_tokens=True
        )
    return found


def chat(model: Path) -> str:
    """Return prompts with a model's own answers."""
    path = texts.CACHE / f"chat-{texts.digest(str(model))}.txt"
    if not path.exists():
        chats = as_chat(model, prompts(PROMPT_BATCH))
        turns = zip(chats, answers(model, chats, 96), strict=True)
        path.write_text("".join(f"{asked}{answer}<|im_end|>\n" for asked, answer in turns))
    return path.read_text()


def windows(model: Path, chatting: Path, count: int) -> dict[str, torch.Tensor]:
    kinds = {
        "prose": debian_history("en"),
        "code": texts.code(),
        "chat": chat(chatting),
        "German": debian_history("de"),
    }
    return texts.spread(model, kinds, count)
