"""Turns any bytes into a series of choices, and choices into damage to a JSON value.

The bytes come from atheris or from Hypothesis. When they run out every choice is the first one,
which does no damage, so a shorter input is a simpler case.
"""

import ast
import copy
import functools
import inspect
import itertools

import msgspec
from msgspec import Raw

_ODD = [
    *(None, True, False, 0, 1, -1, 7, 429, 2**31, 2**63, 2**64, 10**400, -(10**400), 0.5, 1e308),
    *("", " ", "\n", "\0", "\x1b[2J", "é世🙂", "{", "}", "{}", "[]", "null", '{"a":1}', "x" * 5000),
    *([], {}, [None], [[]], [{}], ["text"], {"text": "Hi"}),
    *map(Raw, [b'"\\ud800"', b'"\xff"', b"1e999", b"NaN", b"9" * 5000]),
]
# Around the depths at which one version of Python or another gives up.
_DEPTHS = [3, 100, 450, 850, 940, 1450, 9900, 100_000]


class Choices:
    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, count):
        width = max(1, ((count - 1).bit_length() + 7) // 8)
        return int.from_bytes(self.take(width)) % count

    def of(self, options):
        return options[self.below(len(options))]

    def take(self, count):
        return bytes(itertools.islice(self._bytes, count))

    def text(self):
        return self.take(self.below(24)).decode(errors="replace")


@functools.cache
def words_of(*modules):
    """Every short string in these modules, and every field name as it is on the wire."""
    words = set()
    for module in modules:
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                words.update([node.value] if len(node.value) < 48 else [])
        for value in vars(module).values():
            words.update(getattr(value, "__struct_encode_fields__", ()))
    return sorted(words)


def mutated(values, pick, words):
    """A copy of the list `values`, with up to five changes at any depth."""
    values = copy.deepcopy(values)
    for _ in range(pick.below(6)):
        if not (places := list(_places(values))):
            break
        parent, key = pick.of(places)
        match pick.below(6):
            case 0:
                del parent[key]
            case 1 if isinstance(parent, list):
                parent.insert(pick.below(len(parent)), copy.deepcopy(parent[key]))
            case 1 | 2 if isinstance(parent, dict):
                parent[pick.of(words)] = _value(pick, words, places)
            case _:
                parent[key] = _value(pick, words, places)
    return values


def scratched(data, pick):
    """Mostly `data` as it is, and otherwise with some bytes changed, added or lost."""
    for _ in range(pick.of([0] * 12 + [1, 1, 2, 4])):
        at = pick.below(len(data) + 1)
        data = data[:at] + pick.take(pick.below(4)) + data[at + pick.of([0, 1, 4, len(data)]) :]
    return data


def split(data, pick):
    if len(data) < 400 and pick.below(4) == 1:
        return [data[at : at + 1] for at in range(len(data))]
    cuts = sorted(pick.below(len(data) + 1) for _ in range(pick.below(8)))
    return [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]


def as_json(value):
    return msgspec.json.encode(value)


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _value(pick, words, places):
    match pick.below(8):
        case 0:
            return pick.of(words)
        case 1:
            return pick.text()
        case 2:
            parent, key = pick.of(places)
            return copy.deepcopy(parent[key])
        case 3:
            depth = pick.of(_DEPTHS) + pick.below(60)
            return Raw(b'{"a":' * depth + b"1" + b"}" * depth)
        case 4:
            return {pick.of(words): _value(pick, words, places)}
    return copy.deepcopy(pick.of(_ODD))
