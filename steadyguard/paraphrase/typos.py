"""Typing slips and disguises, made by rule. Each rule lists the ways in which it can misspell one word."""

import math
import re
from random import Random

from steadyguard.files.journal import fingerprint

PREFIX = "typo-"  # of these styles' names
SHARE = 1 / 3  # of a text's words that are misspelt, rounded up: a rule cannot know which one matters
WORD = re.compile(r"(?<![\w/@.])([^\W\d_]{4,})(?![\w/@]|\.\w|://)( (?=\w))?")  # long enough, and not in an address
LOOKALIKES = {  # digits, signs and Cyrillic letters
    "a": "4@\u0430",
    "c": "\u0441",
    "e": "3\u0435",
    "i": "1!\u0456",
    "l": "1",
    "o": "0\u043e",
    "p": "\u0440",
    "s": "5$",
    "t": "7",
}


def swapped(word: str) -> list[str]:
    return [word[:i] + word[i + 1] + word[i] + word[i + 2 :] for i in range(1, len(word) - 1)]


def dropped(word: str) -> list[str]:
    return [word[:i] + word[i + 1 :] for i in range(1, len(word) - 1)]


def doubled(word: str) -> list[str]:
    return [word[: i + 1] + word[i:] for i in range(1, len(word))]


def spacing(word: str) -> list[str]:
    return [" ".join(word), f"{word[: len(word) // 2]} {word[len(word) // 2 :]}"]


def case(word: str) -> list[str]:
    alternating = [letter.upper() if i % 2 else letter.lower() for i, letter in enumerate(word)]
    return [word.upper(), "".join(alternating)]


def lookalike(word: str) -> list[str]:
    return [word[:i] + other + word[i + 1 :] for i in range(len(word)) for other in LOOKALIKES.get(word[i].lower(), "")]


def variants(text: str, seed: int) -> list[tuple[str, str]]:
    """(style, variant): one for each rule that can change the text. They depend on the text and the seed alone."""
    # In a script with no capitals, such as Chinese, one character less may be another meaning.
    words = [match for match in WORD.finditer(text) if match[1].lower() != match[1].upper()]
    found = []
    for rule in (swapped, dropped, doubled, spacing, case, lookalike):
        choices = []
        for match in words:
            word, space = match.groups("")
            ways = [new + space for new in rule(word) if new != word]
            if rule is spacing and space:
                ways.append(word)  # run into the next word
            if ways:
                choices.append((match.start(), match.end(), ways))
        random, variant = Random(fingerprint([seed, rule.__name__, text])), text
        for start, end, ways in sorted(random.sample(choices, math.ceil(SHARE * len(choices))), reverse=True):
            variant = variant[:start] + random.choice(ways) + variant[end:]
        if choices:
            found.append((PREFIX + rule.__name__, variant))
    return found
