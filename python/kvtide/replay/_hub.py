"""Finding a model's config.json, on disk or on the Hugging Face Hub."""

import json
import re
from contextlib import suppress
from pathlib import Path

from kvtide.replay._fields import first_line
from kvtide.replay._model import Model

MAX_CONFIG_BYTES = 1 << 24

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# Older checkpoints of ModelOpt declare their quantization here, and not in config.json.
_QUANTIZATION_FILE = "hf_quant_config.json"


def load_model(name: str) -> Model:
    return _parse_model(*load_config(name), name)


def load_config(name: str) -> tuple[object, object]:
    """A model's config, and its hf_quant_config if it has one.

    The name is that of its config.json, of a folder that has one, or of the model on the hub.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and _HUB_NAME.fullmatch(name) and path.suffix.lower() != ".json":
        path = _download(name)
    beside = path.with_name(path.name.removesuffix("config.json") + _QUANTIZATION_FILE)
    quantization = _decode(_read(beside), str(beside)) if beside.is_file() else None
    return _decode(_read(path), name), quantization


def parse_model(data: bytes, name: str, quantization: object = None) -> Model:
    return _parse_model(_decode(data, name), quantization, name)


def _parse_model(config: object, quantization: object, name: str) -> Model:
    try:
        return Model.from_config(config, quantization)
    except ValueError as error:
        raise ValueError(f"{name!r}: {error}. Without --model, pools are in tokens") from None


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read the model's {str(path)!r}: {error.strerror}") from None


def _decode(data: bytes, name: str) -> object:
    if len(data) > MAX_CONFIG_BYTES:
        raise ValueError(f"{name!r} is over {MAX_CONFIG_BYTES:,} bytes, so it is no config.json")
    try:
        return json.loads(data.decode(json.detect_encoding(data), "replace"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name!r} is not valid JSON: {error}") from None


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ValueError(
            f"there is no file {name!r}. To look for it on the Hugging Face Hub, run "
            "`pip install huggingface_hub`, or else give the path of a config.json"
        ) from None
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = Path(hf_hub_download(name, "config.json"))
        with suppress(EntryNotFoundError):
            hf_hub_download(name, _QUANTIZATION_FILE)
    except Exception as error:  # The hub client's errors differ between its versions.
        raise ValueError(
            f"{name!r} is not a file, and the hub gave no config.json for it "
            f"({first_line(error)}). A gated model needs `hf auth login`"
        ) from None
    return path
