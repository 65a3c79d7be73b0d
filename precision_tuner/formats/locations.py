"""A model's location: a path, or a file on the Hugging Face Hub."""

from pathlib import Path

from precision_tuner.system.files import written_in

HUB_PREFIX = "hf://"


def is_on_hub(source: str) -> bool:
    return source.startswith(HUB_PREFIX)


def resolve_source(source: str, base: Path) -> str:
    """A model's location as written in a YAML file in the folder `base`."""
    return source if is_on_hub(source) else str(written_in(base, source))
