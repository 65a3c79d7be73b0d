"""Find a model's file, on disk or on the Hugging Face Hub."""

from pathlib import Path

from precision_tuner.formats.locations import HUB_PREFIX, is_on_hub
from precision_tuner.system.errors import InputError, summary


def fetch(source: str, if_missing: str = "Give the path of an .onnx file.") -> Path:
    """The local file for a path or for `hf://OWNER/REPO/FILE`."""
    if not is_on_hub(source):
        if not Path(source).is_file():
            raise InputError(f"There is no model file at {source}. {if_missing}")
        return Path(source)

    from huggingface_hub import constants, snapshot_download

    parts = source.removeprefix(HUB_PREFIX).split("/")
    remedy = f"Check that it has the form {HUB_PREFIX}OWNER/REPO/FILE.onnx, or download it and give its path."
    if len(parts) < 3 or not {"", ".", ".."}.isdisjoint(parts):
        raise InputError(f"Cannot fetch {source}. {remedy}")
    repository, file = "/".join(parts[:2]), "/".join(parts[2:])
    # The Hub's usual cache holds symbolic links, which ONNX refuses as external weights.
    folder = Path(constants.HF_ASSETS_CACHE, "precision-tuner", repository)
    try:
        snapshot_download(repository, allow_patterns=[file, f"{file}?data*"], local_dir=folder)
    except Exception as error:
        raise InputError(f"Cannot fetch {source}: {summary(error)} {remedy}") from error
    if not (folder / file).is_file():
        raise InputError(f"{repository} has no file {file}. {remedy}")
    return folder / file
