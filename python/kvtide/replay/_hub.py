"""Finding a model's config.json, on disk or on the Hugging Face Hub."""

import json
import re
from pathlib import Path

from kvtide.replay._model import Model

MAX_CONFIG_BYTES = 1 << 24

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def load_model(name: str) -> Model:
    """Loads a model from its config.json, a folder that has one, or its name on the hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and _HUB_NAME.fullmatch(name) and path.suffix.lower() != ".json":
        path = _download(name)
    with path.open("rb") as file:
        return parse_model(file.read(MAX_CONFIG_BYTES + 1), name)


def parse_model(data: bytes, name: str) -> Model:
    if len(data) > MAX_CONFIG_BYTES:
        raise ValueError(f"{name!r} is over {MAX_CONFIG_BYTES:,} bytes, so it is no config.json")
    try:
        config = json.loads(data.decode(json.detect_encoding(data), "replace"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name!r} is not valid JSON: {error}") from None
    try:
        return Model.from_config(config)
    except ValueError as error:
        raise ValueError(f"{name!r}: {error}. Without --model, pools are in tokens") from None


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(
            f"there is no file {name!r}. To look for it on the Hugging Face Hub, run "
            "`pip install huggingface_hub`, or else give the path of a config.json"
        ) from None
    try:
        return Path(hf_hub_download(name, "config.json"))
    except (
        Exception
    ) as error:  # The hub client's HTTP library, and so its errors, differ between versions.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name!r} is not a file, and the hub gave no config.json for it ({cause!r}). "
            "A gated model needs `hf auth login`"
        ) from None
