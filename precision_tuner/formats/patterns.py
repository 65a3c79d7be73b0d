"""Shell-style patterns over node names and module paths: matching them, and finding a few that select a given set."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from fnmatch import translate
from functools import partial

from precision_tuner.system.errors import InputError, suggestion

_NUMBER = re.compile(r"(?<![0-9])[0-9]+")
_LAST_DIGIT = re.compile(r"[0-9](?![0-9])(?![-0-9]*\])")  # outside a class
_COUNTER = re.compile(r"_[0-9]+$")


def matching(pattern: str, names: Iterable[str]) -> Iterator[str]:
    return filter(re.compile(translate(pattern)).match, names)


def matching_modules(pattern: str, names: Iterable[str], paths: Mapping[str, str]) -> Iterator[str]:
    """By module path. A pattern for a module selects all that is inside it."""
    matches = re.compile("|".join(map(translate, [pattern, f"{pattern}[./]*"]))).match
    return (name for name in names if name in paths and matches(paths[name]))


def select(
    patterns: Iterable[str], names: Collection[str], kind: str, paths: Mapping[str, str], *, by_both: bool = False
) -> frozenset[str]:
    """A pattern that matches nothing is an error, since it would silently drop a pin.

    Without `by_both`, module paths count only for a pattern that matches no name, so stored ones keep their meaning.
    """
    selected: set[str] = set()
    for pattern in patterns:
        found = list(matching(pattern, names))
        found += matching_modules(pattern, names, paths) if by_both or not found else ()
        if not found:
            known = dict.fromkeys(escaped(one) for name in names for one in (name, paths.get(name, name)))
            raise InputError(
                f"The pattern {pattern!r} matches no {kind} of the model."
                f"{suggestion(pattern, known, most=3)} Correct it, or tune again."
            )
        selected.update(found)
    return frozenset(selected)


def patterns_for(selected: Collection[str], names: Collection[str], paths: Mapping[str, str]) -> list[str]:
    """Patterns that match exactly `selected` among `names`, in the order of `names`. Module paths go first."""
    with_paths = {name for name in selected if name in paths}
    by_path = _cover(
        with_paths, names, lambda name: _module_spellings(paths[name]), partial(matching_modules, paths=paths)
    )
    with suppress(InputError):
        if by_path and select(by_path := _fold_digits(_fold_digits(by_path)), names, "", paths) == with_paths:
            return by_path + _fold_digits(_cover({*selected} - with_paths, names, _spellings, matching))
    return _fold_digits(_cover(selected, names, _spellings, matching))


def _cover(
    selected: Collection[str],
    names: Collection[str],
    spellings: Callable[[str], Iterable[str]],
    match: Callable[[str, Iterable[str]], Iterator[str]],
) -> list[str]:
    others = [name for name in names if name not in selected]
    uncovered = dict.fromkeys(name for name in names if name in selected)
    too_wide: set[str] = set()

    def is_exact(pattern: str) -> bool:
        if pattern not in too_wide and next(match(pattern, others), None) is not None:
            too_wide.add(pattern)
        return pattern not in too_wide

    patterns = []
    while uncovered:
        name = next(iter(uncovered))
        options = {pattern: list(match(pattern, uncovered)) for pattern in spellings(name) if is_exact(pattern)}
        if not options:  # as for a module path that another one starts with
            return []
        pattern = max(options, key=lambda option: len(options[option]))  # the narrowest of those that cover most
        patterns.append(pattern)
        for covered in options[pattern]:
            del uncovered[covered]
    return patterns


def escaped(text: str) -> str:
    return re.sub(r"([*?[])", r"[\1]", text)


def _spellings(name: str) -> Iterator[str]:
    """Patterns that match `name`, narrow ones first."""
    literal = escaped(name)
    scopes = [literal[: slash.end()] + "*" for slash in re.finditer("/", literal)]
    for stem in (literal, _COUNTER.sub("", literal) + "*", *reversed(scopes)):
        yield from _with_any_numbers(stem)
    if "/" in literal:
        yield "*/" + _COUNTER.sub("", literal.rpartition("/")[2]) + "*"


def _module_spellings(path: str) -> Iterator[str]:
    """Its whole module where that is exact, and else its operator there. A constant is always named alone."""
    module, _, operator = escaped(path).rpartition("/")
    stems = [module, f"{module}/{operator}", f"{module}/{_COUNTER.sub('', operator)}*"]
    for stem in filter(None, stems[1:2] if ":" in operator else stems):
        yield from _with_any_numbers(stem)


def _with_any_numbers(stem: str) -> Iterator[str]:
    yield stem
    for number in _NUMBER.finditer(stem):
        yield f"{stem[: number.start()]}*{stem[number.end() :]}"
    yield re.sub(r"\*+", "*", _NUMBER.sub("*", stem))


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
