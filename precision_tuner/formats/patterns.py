"""Shell-style patterns over node names: matching them, and finding a few that select a given set."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from fnmatch import translate

from precision_tuner.system.errors import InputError, suggestion

_NUMBER = re.compile(r"(?<![0-9])[0-9]+")
_LAST_DIGIT = re.compile(r"[0-9](?![0-9])")
_COUNTER = re.compile(r"_[0-9]+$")


def matching(pattern: str, names: Iterable[str]) -> Iterator[str]:
    return filter(re.compile(translate(pattern)).match, names)


def select(patterns: Iterable[str], names: Collection[str], kind: str) -> frozenset[str]:
    """A pattern that matches nothing is an error, since it would silently drop a pin."""
    selected: set[str] = set()
    for pattern in patterns:
        if not (found := list(matching(pattern, names))):
            raise InputError(
                f"The pattern {pattern!r} matches no {kind} of the model."
                f"{suggestion(pattern, map(escaped, names), most=3)} Correct it, or tune again."
            )
        selected.update(found)
    return frozenset(selected)


def patterns_for(selected: Collection[str], names: Collection[str]) -> list[str]:
    """Patterns that match exactly `selected` among `names`, in the order of `names`."""
    others = [name for name in names if name not in selected]
    uncovered = dict.fromkeys(name for name in names if name in selected)
    too_wide: set[str] = set()

    def is_exact(pattern: str) -> bool:
        if pattern not in too_wide and next(matching(pattern, others), None) is not None:
            too_wide.add(pattern)
        return pattern not in too_wide

    patterns = []
    while uncovered:
        name = next(iter(uncovered))
        options = {pattern: list(matching(pattern, uncovered)) for pattern in _spellings(name) if is_exact(pattern)}
        pattern = max(options, key=lambda option: len(options[option]))  # the narrowest of those that cover most
        patterns.append(pattern)
        for covered in options[pattern]:
            del uncovered[covered]
    return _fold_digits(patterns)


def escaped(text: str) -> str:
    return re.sub(r"([*?[])", r"[\1]", text)


def _spellings(name: str) -> Iterator[str]:
    """Patterns that match `name`, narrow ones first."""
    literal = escaped(name)
    scopes = [literal[: slash.end()] + "*" for slash in re.finditer("/", literal)]
    for stem in (literal, _COUNTER.sub("", literal) + "*", *reversed(scopes)):
        yield stem
        for number in _NUMBER.finditer(stem):
            yield f"{stem[: number.start()]}*{stem[number.end() :]}"
        yield re.sub(r"\*+", "*", _NUMBER.sub("*", stem))
    if "/" in literal:
        yield "*/" + _COUNTER.sub("", literal.rpartition("/")[2]) + "*"


def _fold_digits(patterns: list[str]) -> list[str]:
    """Merge patterns that differ in one digit into one with a class, such as `block.[2-7]`."""
    groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for pattern in patterns:
        for digit in _LAST_DIGIT.finditer(pattern):
            groups[pattern[: digit.start()], pattern[digit.end() :]][pattern] = digit[0]
    replacements: dict[str, str] = {}
    for (before, after), members in sorted(groups.items(), key=lambda group: -len(group[1])):
        free = {pattern: digit for pattern, digit in members.items() if pattern not in replacements}
        if len(free) > 1:
            digits = "".join(sorted(free.values()))
            span = f"{digits[0]}-{digits[-1]}" if len(digits) > 2 and digits in "0123456789" else digits
            replacements |= dict.fromkeys(free, f"{before}[{span}]{after}")
    return list(dict.fromkeys(replacements.get(pattern, pattern) for pattern in patterns))
