"""The backend's settings, as they travel in vLLM's `additional_config`."""

import difflib
import functools
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    ConfigDict,
    Field,
    PlainValidator,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    with_config,
)

from kvtide._sizes import Size, parse_bytes

BACKEND_KEY = "kv_cache_backend"
OPTIONS_KEY = "kv_cache_backend_config"
# The plugin sets this private key, since vLLM's config cannot tell a 0 that was given from its own.
INTERVAL_KEY = "_kvtide_retention_interval_is_set"
# It sets this one to the ranks behind a front end, since vLLM has a dense model's rank forget them.
RANKS_KEY = "_kvtide_num_ranks"

# "default" lets a command line turn off what a config file turned on.
BACKENDS = ("default", "kvtide")

_KEYS = (BACKEND_KEY, OPTIONS_KEY)
_MAX_SECONDS = 86_400


def _without_per_second(rate: str | int) -> str:
    return str(rate).strip().removesuffix("/s")


def _checked_size(given: Any, field: ValidationInfo) -> Any:
    amount = _without_per_second(given) if field.field_name == "disk_write_rate" else given
    # A tier takes no percentage, as the scheduler and the workers may be on unlike hosts.
    size = Size.parse(amount, allows_share=field.field_name in ("budget", "min", "max"))
    if not size.amount and field.field_name != "min":
        raise ValueError(f"it must be more than nothing, got {given!r}")
    return given


_Size = Annotated[str | int | None, PlainValidator(_checked_size)]
_Text = Annotated[StrictStr, Field(pattern=r"\S")]
_Seconds = Annotated[StrictInt | StrictFloat, Field(ge=0, le=_MAX_SECONDS)]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Options:
    eviction: Literal["adaptive", "lru"] = "adaptive"
    dedup: StrictBool = True
    memory: Literal["auto", "fixed", "elastic"] = "auto"
    gdn: Literal["auto", "kvtide", "stock"] = "auto"
    name: _Text | None = None
    pool: _Text | None = None
    budget: _Size = None
    min: _Size = None
    max: _Size = None
    allow_untested_vllm: StrictBool = False
    admission: Literal["adaptive", "stock"] = "adaptive"
    placement: Literal["adaptive", "stock"] = "adaptive"
    max_wait_s: _Seconds | Literal["auto"] = "auto"
    sleep_after_s: _Seconds | None = None
    host: _Size = None
    disk: _Size = None
    disk_path: _Text | None = None
    disk_write_rate: _Size = None
    record: _Text | None = None

    def __post_init__(self) -> None:
        if self.memory == "fixed" and self._asks_to_share:
            raise ValueError(
                'kvtide\'s "pool", "budget", "min", "max" and "sleep_after_s" need elastic memory, '
                'but "memory" is "fixed". Drop them, or drop "memory".'
            )
        if any(given is not None for given in (self.disk, self.disk_path, self.disk_write_rate)):
            self._require_whole_disk_tier()

    def _require_whole_disk_tier(self) -> None:
        needed = {
            "disk": 'its size, as in "2TiB"',
            "disk_path": 'its folder, as in "/mnt/nvme/kvtide"',
            "host": 'the memory through which its blocks pass, as in "150GiB"',
        }
        lacked = [f'"{key}", {what}' for key, what in needed.items() if getattr(self, key) is None]
        if lacked:
            raise ValueError(f"kvtide's disk tier also needs {', and '.join(lacked)}.")

    @property
    def host_bytes(self) -> int:
        """The size of the host tier, or 0 if there is none."""
        return 0 if self.host is None else parse_bytes(self.host)

    @property
    def disk_bytes(self) -> int:
        """The size of the disk tier, or 0 if there is none."""
        return 0 if self.disk is None else parse_bytes(self.disk)

    @property
    def disk_bytes_per_second(self) -> int | None:
        rate = self.disk_write_rate
        return None if rate is None else parse_bytes(_without_per_second(rate))

    @property
    def fixed_max_wait_s(self) -> float | None:
        """The operator's bound on a wait, or None if each request's is worked out."""
        return None if self.max_wait_s == "auto" else self.max_wait_s

    @property
    def is_elastic(self) -> bool:
        return self.memory == "elastic" or self._asks_to_share

    @property
    def _asks_to_share(self) -> bool:
        sharing = (self.pool, self.budget, self.min, self.max, self.sleep_after_s)
        return any(it is not None for it in sharing)

    @classmethod
    def parse(cls, given: object) -> Self:
        """Reads the options from a mapping or its JSON text, and checks them."""
        if isinstance(given, str):
            try:
                given = json.loads(given)
            except (ValueError, RecursionError) as error:
                raise ValueError(
                    f"{OPTIONS_KEY} is not valid JSON ({error}): {given!r}. "
                    f"Write it like '{cls()}'."
                ) from None
        if given is None:
            return cls()
        if not isinstance(given, Mapping):
            raise ValueError(f"{OPTIONS_KEY} must be an object like '{cls()}', got {given!r}.")
        try:
            return _validator().validate_python(dict(given))  # type: ignore[return-value]
        except ValidationError as error:
            raise ValueError(_explain(error, given)) from None

    @staticmethod
    def of(additional_config: object) -> "Options":
        """A config's options. vLLM copies configs freely, so they are remembered by their text."""
        given = _as_mapping(additional_config).get(OPTIONS_KEY)
        try:
            text = given if isinstance(given, str) else json.dumps(given)
        except (TypeError, ValueError, RecursionError):
            return Options.parse(given)
        return _parse_once(text)

    def __str__(self) -> str:
        return json.dumps({key: value for key, value in asdict(self).items() if value is not None})


_parse_once = functools.cache(Options.parse)


@functools.cache
def _validator() -> TypeAdapter[Options]:
    return TypeAdapter(Options)


def _explain(failure: ValidationError, given: Mapping[Any, object]) -> str:
    """The first of pydantic's errors, in words that name the option and what it takes."""
    error = failure.errors()[0]
    if not error["loc"]:
        return str(error["ctx"]["error"])
    key, types = error["loc"][0], {field.name: field.type for field in fields(Options)}
    if key not in types:
        return _unknown("kvtide option", key, types)
    kind, value = types[str(key)], given[key]
    if kind is _Size:
        return f'kvtide\'s "{key}": {error["ctx"]["error"]}.'
    if _Text in get_args(kind):
        return f'kvtide\'s "{key}" must be some text, got {value!r}.'
    if _Seconds in get_args(kind):
        or_auto = ', or "auto"' * (key == "max_wait_s")
        return (
            f'kvtide\'s "{key}" must be a number from 0 to {_MAX_SECONDS}{or_auto}, got {value!r}.'
        )
    return _unknown(f"kvtide {key}", value, (True, False) if kind is StrictBool else get_args(kind))


def is_selected(additional_config: object) -> bool:
    """Whether the user chose kvtide. A choice that is half made or misspelt is an error."""
    config = _as_mapping(additional_config)
    for key in config:
        name = str(key).lower().replace("-", "_")
        if name.startswith(BACKEND_KEY) or difflib.get_close_matches(name, _KEYS, cutoff=0.85):
            _require_choice("additional_config key", key, _KEYS)
    backend = config.get(BACKEND_KEY)
    if backend is not None:
        _require_choice(BACKEND_KEY, backend, BACKENDS)
    elif config.get(OPTIONS_KEY) is not None:
        raise ValueError(
            f"{OPTIONS_KEY} is given, but no backend is chosen. Add `--kv-cache-backend kvtide`, "
            f'or offline "{BACKEND_KEY}": "kvtide" in additional_config.'
        )
    return backend == "kvtide"


def has_host_tier(additional_config: object) -> bool:
    """Whether the user chose kvtide, and gave it the option `host`."""
    return is_selected(additional_config) and Options.of(additional_config).host is not None


def is_interval_set(additional_config: object) -> bool:
    """Whether the command line had --prefix-cache-retention-interval."""
    return INTERVAL_KEY in _as_mapping(additional_config)


def others_settings(additional_config: object) -> dict[str, object]:
    """The entries that are not kvtide's."""
    own = (*_KEYS, INTERVAL_KEY, RANKS_KEY)
    return {key: value for key, value in _as_mapping(additional_config).items() if key not in own}


def _as_mapping(additional_config: object) -> Mapping[str, Any]:
    # vLLM also accepts an opaque object here, which cannot carry our keys.
    return additional_config if isinstance(additional_config, Mapping) else {}


def _require_choice(what: str, given: object, choices: Collection[str]) -> None:
    if given not in choices:
        raise ValueError(_unknown(what, given, choices))


def _unknown(what: str, given: object, choices: Collection[str | bool]) -> str:
    names = {json.dumps(choice).strip('"'): choice for choice in choices}
    close = difflib.get_close_matches(str(given).lower(), names, n=1)
    hint = ""
    if close and isinstance(names[close[0]], bool):
        hint = f" Did you mean {close[0]}, with no quotes?"
    elif close:
        hint = f" Did you mean {close[0]!r}?"
    return f"Unknown {what} {given!r}.{hint} Choose from: {', '.join(names)}."
