"""The backend's settings, as they travel in vLLM's `additional_config`."""

import difflib
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

from kvtide._sizes import Size, parse_bytes

BACKEND_KEY = "kv_cache_backend"
OPTIONS_KEY = "kv_cache_backend_config"
# The plugin sets this private key, since vLLM's config cannot tell a 0 that was given from its own.
INTERVAL_KEY = "_kvtide_retention_interval_is_set"

# "default" lets a command line turn off what a config file turned on.
BACKENDS = ("default", "kvtide")

_KEYS = (BACKEND_KEY, OPTIONS_KEY)
_CHOICES: dict[str, tuple[str, ...] | tuple[bool, ...]] = {
    "eviction": ("adaptive", "lru"),
    "admission": ("adaptive", "stock"),
    "dedup": (True, False),
    "memory": ("auto", "fixed", "elastic"),
    "gdn": ("auto", "kvtide", "stock"),
    "allow_untested_vllm": (True, False),
}
_MAX_SECONDS = 86_400
_SECONDS = ("max_wait_s", "sleep_after_s")
_NAMES = ("name", "pool", "record")
_SIZES = ("budget", "min", "max", "host")


@dataclass(frozen=True)
class Options:
    eviction: str = "adaptive"
    dedup: bool = True
    memory: str = "auto"
    gdn: str = "auto"
    name: str | None = None
    pool: str | None = None
    budget: str | int | None = None
    min: str | int | None = None
    max: str | int | None = None
    allow_untested_vllm: bool = False
    admission: str = "adaptive"
    max_wait_s: float = 600
    sleep_after_s: float | None = None
    host: str | int | None = None
    record: str | None = None

    def __post_init__(self) -> None:
        if self.memory == "fixed" and self._asks_to_share:
            raise ValueError(
                'kvtide\'s "pool", "budget", "min", "max" and "sleep_after_s" need elastic memory, '
                'but "memory" is "fixed". Drop them, or drop "memory".'
            )

    @property
    def host_bytes(self) -> int:
        """The size of the host tier, or 0 if there is none."""
        return 0 if self.host is None else parse_bytes(self.host)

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
        for key, value in given.items():
            _require_choice("kvtide option", key, (*_CHOICES, *_NAMES, *_SIZES, *_SECONDS))
            if key in _CHOICES:
                _require_choice(f"kvtide {key}", value, _CHOICES[key])
            elif key in _SECONDS:
                _require_seconds(key, value)
            elif key in _SIZES:
                _require_size(key, value)
            elif not (isinstance(value, str) and value.strip()):
                raise ValueError(f'kvtide\'s "{key}" must be some text, got {value!r}.')
        return cls(**given)

    @classmethod
    def of(cls, additional_config: object) -> Self:
        return cls.parse(_as_mapping(additional_config).get(OPTIONS_KEY))

    def __str__(self) -> str:
        return json.dumps({key: it for key, it in asdict(self).items() if it is not None})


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


def _as_mapping(additional_config: object) -> Mapping[str, Any]:
    # vLLM also accepts an opaque object here, which cannot carry our keys.
    return additional_config if isinstance(additional_config, Mapping) else {}


def _require_seconds(key: str, given: object) -> None:
    is_number = isinstance(given, int | float) and not isinstance(given, bool)
    if not (is_number and 0 <= given <= _MAX_SECONDS):  # type: ignore[operator]
        raise ValueError(
            f'kvtide\'s "{key}" must be a number from 0 to {_MAX_SECONDS}, got {given!r}.'
        )


def _require_size(key: str, given: Any) -> None:
    try:
        # "host" takes no percentage, as the scheduler and the workers may be on unlike hosts.
        size = Size.parse(given, allows_share=key != "host")
    except ValueError as error:
        raise ValueError(f'kvtide\'s "{key}": {error}.') from None
    if not size.amount and key != "min":
        raise ValueError(f'kvtide\'s "{key}" must be more than nothing, got {given!r}.')


def _require_choice(what: str, given: object, choices: Collection[str | bool]) -> None:
    if isinstance(given, str | bool) and given in choices:
        return
    names = {it if isinstance(it, str) else json.dumps(it): it for it in choices}
    close = difflib.get_close_matches(str(given).lower(), names, n=1)
    hint = ""
    if close and isinstance(names[close[0]], bool):
        hint = f" Did you mean {close[0]}, with no quotes?"
    elif close:
        hint = f" Did you mean {close[0]!r}?"
    raise ValueError(f"Unknown {what} {given!r}.{hint} Choose from: {', '.join(names)}.")
