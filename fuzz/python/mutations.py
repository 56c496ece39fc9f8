"""Inputs that stay near valid JSON, since coverage cannot guide a fuzzer through C's parser."""

import sys

import atheris

_ODD_VALUES = [None, True, False, "", 0, -1, 0.5, 1e308, 2**64, 10**400, float("nan"), "1e999"]


def fuzz(check):
    atheris.Setup(sys.argv, lambda data: check(atheris.FuzzedDataProvider(data)))
    atheris.Fuzz()


def value(source, words, depth=0):
    match source.ConsumeIntInRange(0, 6 if depth < 3 else 4):
        case 0:
            return source.ConsumeIntInRange(0, 1 << source.ConsumeIntInRange(0, 26))
        case 1:
            return source.PickValueInList(_ODD_VALUES)
        case 2:
            return source.PickValueInList(words)
        case 3:
            return source.ConsumeUnicode(source.ConsumeIntInRange(0, 24))
        case 4:
            return source.ConsumeFloat()
        case 5:
            return [value(source, words, depth + 1) for _ in range(source.ConsumeIntInRange(0, 5))]
        case _:
            return edited(source, {}, words, depth + 1)


def edited(source, fields, words, depth=0):
    """`fields` with a few of `words` set to anything."""
    keys = [source.PickValueInList(words) for _ in range(source.ConsumeIntInRange(0, 3))]
    return fields | {key: value(source, words, depth) for key in keys}


def damaged(source, data):
    """`data`, at times with a few bytes replaced, or repeated many times."""
    while source.ConsumeIntInRange(0, 3) == 3:
        start = source.ConsumeIntInRange(0, len(data))
        patch = source.ConsumeBytes(source.ConsumeIntInRange(0, 8))
        patch *= source.PickValueInList([1, 1, 1, 5000])
        data = data[:start] + patch + data[start + source.ConsumeIntInRange(0, 8) :]
    return data


def require_explained(error):
    """A refusal is our own, in one line that is safe in a terminal."""
    assert str(error).isprintable(), ascii(error)
    frame = error.__traceback__
    while frame.tb_next:
        frame = frame.tb_next
    assert frame.tb_frame.f_globals["__name__"].startswith("kvtide."), ascii(error)
