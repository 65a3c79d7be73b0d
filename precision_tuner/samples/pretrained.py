"""Find and load the tokenizer, preprocessor and configuration that come with a model."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precision_tuner.formats.job import Job
from precision_tuner.formats.locations import HUB_PREFIX, is_on_hub
from precision_tuner.samples.raw import optional
from precision_tuner.system.errors import InputError, summary

REMEDY = "Give --preprocessor a folder or hf://OWNER/REPO with all its files"
_OTHER_FILES = ("special_tokens_map.json", "added_tokens.json", "merges.txt", "vocab.*", "*.model")


@dataclass(frozen=True)
class Pretrained:
    loader: str  # a class of Transformers
    files: tuple[str, ...]  # of which it needs one

    def load(self, home: str, purpose: str, remedy: str = f"{REMEDY}.") -> Any:
        """No code from those files is run."""
        if not is_on_hub(home) and not _files_in(Path(home), self.files):
            raise InputError(f"{purpose}, the model needs its {self.files[0]}, which is not in {home}. {remedy}")
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it would warn that PyTorch is missing
        loader = getattr(optional("transformers"), self.loader)
        source = home.removeprefix(HUB_PREFIX) if is_on_hub(home) else Path(home).absolute()
        try:
            return loader.from_pretrained(source, trust_remote_code=False)
        except Exception as error:
            raise InputError(f"{home} has no usable {self.files[0]}: {summary(error)} {remedy}") from error


TOKENIZER = Pretrained("AutoTokenizer", ("tokenizer.json", "tokenizer_config.json"))
IMAGE_PROCESSOR = Pretrained("AutoImageProcessor", ("preprocessor_config.json", "processor_config.json"))
FEATURE_EXTRACTOR = Pretrained("AutoFeatureExtractor", IMAGE_PROCESSOR.files)
CONFIGURATION = Pretrained("AutoConfig", ("config.json",))
GENERATION = Pretrained("GenerationConfig", ("generation_config.json",))


def preprocessor_home(job: Job) -> str:
    """As the job says, or else with the model. Repositories often keep that in a subfolder `onnx`."""
    if job.preprocessor:
        return job.preprocessor
    if is_on_hub(job.model):
        return HUB_PREFIX + "/".join(job.model.removeprefix(HUB_PREFIX).split("/")[:2])
    folder = Path(job.model).absolute().parent
    is_subfolder = folder.name == "onnx" and not _files_in(folder, TOKENIZER.files + IMAGE_PROCESSOR.files)
    return str(folder.parent if is_subfolder else folder)


def preprocessor_files(job: Job) -> list[Path]:
    home, kinds = preprocessor_home(job), (TOKENIZER, IMAGE_PROCESSOR, CONFIGURATION, GENERATION)
    return [] if is_on_hub(home) else _files_in(Path(home), sum((kind.files for kind in kinds), _OTHER_FILES))


def _files_in(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [file for pattern in patterns for file in sorted(folder.glob(pattern))]
