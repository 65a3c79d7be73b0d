"""The words that a model or a pair of models gives, against those that fp32 gives."""

import unicodedata
from dataclasses import dataclass, field, fields
from functools import partial

import numpy as np

from precision_tuner.accuracy.checks import Check, Part
from precision_tuner.accuracy.fp32 import Fp32Runner
from precision_tuner.accuracy.rollout import LATER_STEPS, WORD_ERRORS
from precision_tuner.formats.limits import TranscriptLimits
from precision_tuner.graph.decoder import Decoder
from precision_tuner.graph.model import Model, Run, Tensors
from precision_tuner.graph.pair import Handover
from precision_tuner.samples.raw import optional
from precision_tuner.samples.vocabulary import Tokens, Vocabulary, Words
from precision_tuner.system.errors import InputError, summary

_WORDS_SHOWN = 4


@dataclass(frozen=True)
class Transcript:
    """Of one row."""

    tokens: Tokens
    words: Words


@dataclass(frozen=True)
class Greedy:
    """Decoding that always takes the best token."""

    decoder: Decoder
    prompt: dict[int, int]
    end: int | None
    most: int

    def tokens(self, inputs: Tensors, results: Tensors, run: Run) -> list[Tokens] | None:
        """From the first step's inputs and results. None if a step gives no finite scores."""
        rows: list[list[int]] = [[] for _ in inputs[self.decoder.ids]]
        is_open = np.ones(len(rows), bool)
        for position in range(1, self.most + 1):
            if not results or not np.isfinite((logits := self.decoder.last_logits(results)).max(-1))[is_open].all():
                return None
            picks = np.full(len(rows), self.prompt[position]) if position in self.prompt else logits.argmax(-1)
            is_open &= (picks != self.end) | (position in self.prompt)
            for row in np.flatnonzero(is_open):
                rows[row].append(int(picks[row]))
            if not is_open.any() or position == self.most:
                break
            results = run(inputs := self.decoder.next_inputs(inputs, results, picks))
        return list(map(tuple, rows))


@dataclass(frozen=True)
class Transcriber:
    """For a model that gives the scores of a token for each frame, as under CTC."""

    output: str  # the one that the words come from
    limits: TranscriptLimits
    vocabulary: Vocabulary

    def tokens(self, inputs: Tensors, results: Tensors, run: Run) -> list[Tokens] | None:
        if (scores := results[self.output]).ndim != 3:
            raise InputError(
                f"Transcripts need {self.output!r} as batch x frames x tokens. For an encoder, add --decoder."
            )
        return list(map(tuple, scores.argmax(-1).tolist()))

    def transcripts(self, inputs: Tensors, results: Tensors, run: Run) -> tuple[Transcript, ...]:
        if (rows := self.tokens(inputs, results, run)) is None:
            raise InputError("The decoder gives NaN even in fp32. Check that it belongs to this encoder.")
        return tuple(Transcript(row, self.vocabulary.words(row)) for row in rows)

    def check(self, expected: tuple[Transcript, ...], inputs: Tensors, results: Tensors, run: Run) -> Check:
        if (rows := self.tokens(inputs, results, run)) is None:
            return Check.absolute(self.output, LATER_STEPS, 1, "a later step gives NaN or infinite scores")
        pairs = [
            (right.words, right.words if right.tokens == row else self.vocabulary.words(row))
            for right, row in zip(expected, rows, strict=True)
        ]
        return Part(self.output, WORD_ERRORS, content=pairs, judge=partial(_judge, self.output, self.limits))


@dataclass(frozen=True)
class DecoderTranscriber(Transcriber):
    """For a decoder, whose samples are first steps."""

    greedy: Greedy

    def tokens(self, inputs: Tensors, results: Tensors, run: Run) -> list[Tokens] | None:
        return self.greedy.tokens(inputs, results, run)


@dataclass(frozen=True)
class EncoderTranscriber(Transcriber):
    """For an encoder, with its decoder in fp32."""

    greedy: Greedy
    handover: Handover
    decoder: Model
    decoder_identity: tuple[str, str | None]  # the hashes of its files
    _loaded: list[Fp32Runner] = field(default_factory=list, init=False, compare=False)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), tuple(getattr(self, one.name) for one in fields(self) if one.init)

    def tokens(self, inputs: Tensors, results: Tensors, run: Run) -> list[Tokens] | None:
        self._loaded[:] = self._loaded or [Fp32Runner(self.decoder)]
        first, decode = self.handover.first_inputs(inputs, results, self.greedy.prompt[0]), self._loaded[0].run
        return self.greedy.tokens(first, decode(first), decode)


def _judge(output: str, limits: TranscriptLimits, parts: list[list[tuple[Words, Words]]]) -> list[Check]:
    counted, edits = tuple if limits.verbatim else _as_spoken, optional("rapidfuzz.distance.Levenshtein").editops
    pairs = [(counted(right), counted(got)) for part in parts for right, got in part]
    errors = [(edit, right, got) for right, got in pairs for edit in edits(right, got)]
    words, most = sum(len(right) for right, _ in pairs), limits.word_error_rate
    finding = f"the transcripts have {len(errors)} word error(s) in {words} words, where {most:.1%} are allowed"
    for edit, right, got in errors[:1]:
        finding += f", such as {_around(got, edit.dest_pos)!r} for {_around(right, edit.src_pos)!r}"
    rate = len(errors) / max(1, words)
    return [Check(output, WORD_ERRORS, rate, most, finding, score=rate)]


def _as_spoken(words: Words) -> Words:
    letters = (one for one in " ".join(words).lower() if not unicodedata.category(one).startswith("P"))
    return tuple("".join(letters).split())


def _around(words: Words, position: int) -> str:
    return summary(" ".join(words[max(0, position - 1) :][:_WORDS_SHOWN]), 60)
