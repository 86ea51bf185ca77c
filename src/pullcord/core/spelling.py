"""Tells whether a word was meant to be a name."""

import difflib
import re
from fnmatch import fnmatchcase


def is_typo_of(word: str, name: str) -> bool:
    """Whether one letter was added, dropped, changed or moved.

    The first letter and the digits must agree, as `get_x` and `set_x` are different names, and
    so are `deploy_v1` and `deploy_v2`.
    """
    if word[:1] != name[:1] or re.findall(r"\d", word) != re.findall(r"\d", name):
        return False
    shared = sum(size for *_, size in difflib.SequenceMatcher(a=word, b=name).get_matching_blocks())
    return shared >= max(len(word) - 1, len(name) - 1, 3)


def stands_for(entry: str, name: str) -> bool:
    """Whether a name or pattern means `name`, but for its case, its punctuation or a typo."""
    # "shop.refund" and "refund|cancel" each hold a name.
    words = {_folded(word) for word in (entry, *re.split(r"[;|./ ]+", entry))} - {"", "*"}
    name = _folded(name)
    return any(
        fnmatchcase(name, word) or ("*" not in word and is_typo_of(word, name)) for word in words
    )


def _folded(word: str) -> str:
    return re.sub(r"[^a-z0-9*]", "", word.lower())
