"""How a model's tokens start, end and become words."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from precision_tuner.formats.job import Job
from precision_tuner.samples.pretrained import GENERATION, REMEDY, TOKENIZER, preprocessor_home
from precision_tuner.system.errors import InputError

Tokens = tuple[int, ...]
Words = tuple[str, ...]
_OR_STATE_IT = f"{REMEDY}, or list the first tokens under accuracy.transcripts.prompt."


@dataclass(frozen=True)
class Vocabulary:
    """It holds no tokenizer, since a worker would take seconds to load what it seldom needs."""

    home: str

    @classmethod
    def of(cls, job: Job) -> "Vocabulary":
        return cls(preprocessor_home(job))

    def words(self, tokens: Tokens) -> Words:
        """The tokenizer of a CTC model also joins repeated letters, and drops its blanks."""
        tokenizer = _tokenizer(self.home)
        is_ctc = "CTC" in type(tokenizer).__name__  # whose blank is a special token, and keeps two equal letters apart
        return tuple(tokenizer.decode(list(tokens), skip_special_tokens=not is_ctc).split())

    @property
    def end(self) -> int | None:
        return _tokenizer(self.home).eos_token_id

    def prompt(self, stated: list[int] | None) -> dict[int, int]:
        """The tokens that the decoder does not choose, by position."""
        if stated:
            return dict(enumerate(stated))
        config = GENERATION.load(self.home, "To start its decoder", _OR_STATE_IT)
        if not isinstance(config.decoder_start_token_id, int):
            raise InputError(f"The generation_config.json in {self.home} has no decoder_start_token_id. {_OR_STATE_IT}")
        forced = {0: config.decoder_start_token_id} | dict(getattr(config, "forced_decoder_ids", None) or ())
        if (plain := getattr(config, "no_timestamps_token_id", None)) not in forced.values():  # Whisper's
            forced[max(forced) + 1] = plain
        return {position: token for position, token in forced.items() if token is not None}


@lru_cache(maxsize=1)
def _tokenizer(home: str) -> Any:
    return TOKENIZER.load(home, "To compare transcripts")
