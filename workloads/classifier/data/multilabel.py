"""Tells multi-label strings, such as "cat dog", from class names of several words."""

import re
from collections.abc import Collection

SEPARATORS = re.compile(r"[\s,;|]+")


def made_of_labels(labels: Collection[str]) -> list[str]:
    """Return the labels whose words are all labels too: "cat dog" beside "cat" and "dog"."""
    return [label for label, words in _multiword(labels).items() if all(w in labels for w in words)]


def split_combined(labels: Collection[str], are_tags: bool) -> dict[str, list[str]]:
    """Map each label that is very likely several labels to its parts."""
    multiword, extended = _multiword(labels), extending_another(labels)
    vocabulary = {word for label in labels for word in SEPARATORS.split(label)}
    are_numbers = all(map(str.isdigit, vocabulary))
    are_combinations = bool(extended) and len(labels) > len(vocabulary)
    # In "scab frog_eye" underscores join the words of a name, so the space separates two names.
    has_two_separators = any("_" in label for label in extended)
    if are_tags or are_numbers or are_combinations or has_two_separators:
        return multiword
    return {label: multiword[label] for label in made_of_labels(labels)}


def extending_another(labels: Collection[str]) -> list[str]:
    """Return the labels that add words to another: "clear primary water", but also "ankle boot"."""
    known = {frozenset(SEPARATORS.split(label)) for label in labels}
    return [
        label
        for label, words in _multiword(labels).items()
        if any(word in labels or frozenset(words) - {word} in known for word in words)
    ]


def _multiword(labels: Collection[str]) -> dict[str, list[str]]:
    parts = {label: SEPARATORS.split(label) for label in sorted(labels)}
    return {label: words for label, words in parts.items() if len(words) > 1}
