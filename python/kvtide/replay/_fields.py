"""Values in a user's JSON, however they are spelt."""

import json
import reprlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

# Past this number, neighbouring integers round to the same float.
_MAX_EXACT_FLOAT = 2**53


def whole_number(name: str, value: object, least: int, most: int) -> int:
    """Reads 7, 7.0 and "7" alike."""
    number = value
    if isinstance(value, str):
        with suppress(ValueError):
            number = float(value)
    if isinstance(number, int | float) and not isinstance(number, bool):  # noqa: SIM102
        if least <= number <= most and number == int(number):
            return int(number)
    raise ValueError(f"{name} must be a whole number from {least} to {most:,}, got {show(value)}")


def identifier(name: str, value: object) -> str:
    """One spelling for 7, 7.0 and "7". Any other text is an id too."""
    if isinstance(value, float) and value.is_integer() and abs(value) < _MAX_EXACT_FLOAT:
        value = int(value)
    if type(value) in (int, str) and (text := str(value).strip()):
        return text
    raise ValueError(f"{name} must hold whole numbers or strings, got {show(value)}")


def name_of(value: object) -> str:
    """One spelling for a model, a salt or a session. A log may describe one with an object."""
    with suppress(ValueError):
        return identifier("a name", value)
    return json.dumps(value, sort_keys=True)


def spellings(ids: object) -> list[bytes]:
    """The ids under `hash_ids`, each in its one spelling."""
    if not isinstance(ids, list):
        raise ValueError(f"hash_ids must be a list of ids, got {show(ids)}")
    return [
        b"%d" % it if type(it) is int else identifier("hash_ids", it).encode(errors="surrogatepass")
        for it in ids
    ]


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    """One of some words, in either case."""
    if isinstance(value, str) and (word := value.strip().lower()) in choices:
        return word
    raise ValueError(f"{name} must be one of {', '.join(choices)}, got {show(value)}")


def objects(name: str, value: object) -> list[dict[str, Any]]:
    if not isinstance(value, list):
        raise ValueError(f"{name} must be a list, got {show(value)}")
    for item in value:
        if not isinstance(item, dict):
            raise ValueError(f"{name} must hold objects, got {show(item)}")
    return value


def duration(name: str, value: object) -> float:
    """A length of time. Reads 7, 7.0 and "7" alike."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if 0 <= (number := float(value)) < _MAX_EXACT_FLOAT:
                return number
    raise ValueError(f"{name} must be a number, and not negative, got {show(value)}")


def parsed_if_json(value: object) -> object:
    """The value that a JSON text stands for. Anything else is returned as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def first_key(fields: Mapping[str, object], *keys: str) -> str | None:
    """The first of `keys` that has a value."""
    return next((key for key in keys if fields.get(key) is not None), None)


def show(value: object) -> str:
    """A value's text for an error message. It is short, and safe in a terminal."""
    return "nothing" if value is None else reprlib.repr(value)


def first_line(error: Exception) -> str:
    """The first line of a library's error, escaped because it may quote a user's text."""
    return repr(str(error).strip().partition("\n")[0][:200])
