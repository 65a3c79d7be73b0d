"""How a decoder's outputs become its next inputs, going by the names that exporters give them."""

import re
from dataclasses import dataclass

import numpy as np

from precision_tuner.graph.model import Array, InputSpec, Model, Tensors
from precision_tuner.system.errors import InputError

_CACHE_WORDS = re.compile(r"past|cache|present|kv", re.IGNORECASE)
_ROLES = {"k": "key", "v": "value", "keys": "key", "values": "value", "cross": "encoder"}
_REMEDY = "Remove accuracy.rollout, or name the inputs and outputs as Optimum does."


def is_cache(name: str) -> bool:
    return _CACHE_WORDS.search(name) is not None and "position" not in name.lower()


def is_logits(name: str) -> bool:
    return "logit" in name.lower()


@dataclass(frozen=True)
class Decoder:
    inputs: dict[str, InputSpec]
    ids: str
    logits: str
    caches: dict[str, str]  # each input, with the output that replaces it

    @classmethod
    def of(cls, model: Model, remedy: str = _REMEDY) -> "Decoder":
        tables = [name for name, spec in model.inputs.items() if spec.dtype.kind == "i" and len(spec.dims) == 2]
        ids = [name for name in tables if re.search("ids|token", name.lower())]
        ids = [name for name in ids if not re.search("position|type|mask", name.lower())]
        scores = [name for name in model.outputs if not is_cache(name) and _holds_floats(model, name)]
        logits = [name for name in scores if is_logits(name)]
        logits = logits or (scores if any(map(is_cache, model.inputs)) else [])
        if not ids or len(logits) != 1:
            raise InputError(f"A rollout needs an input of token ids and one output called logits. {remedy}")
        pasts = [name for name, spec in model.inputs.items() if is_cache(name) and spec.dtype.kind == "f"]
        presents = {_slot(name): name for name in model.outputs if is_cache(name)}
        caches = {name: presents[_slot(name)] for name in pasts if _slot(name) in presents}
        unfed = [name for name in pasts if name not in caches and "encoder" not in _slot(name)]
        if unfed or len(set(caches.values())) < len(caches):
            raise InputError(f"A rollout finds no output of its own for the cache {(unfed or pasts)[0]!r}. {remedy}")
        return cls(model.inputs, max(ids, key=lambda name: "decoder" in name), logits[0], caches)

    def first_inputs(self, given: Tensors) -> Tensors:
        """What a bare prompt leaves out: empty caches, and the mask and positions that go with it."""
        ids, found = given[self.ids], {}
        masks = [name for name, spec in self.inputs.items() if self.is_own(name, "mask") and len(spec.dims) == 2]
        mask = next((given[name] for name in masks if name in given), np.ones_like(ids))
        for name, spec in self.inputs.items():
            dynamic = [axis for axis, dim in enumerate(spec.dims) if isinstance(dim, str)]
            if name in self.caches and len(dynamic) in (1, 2):  # the length, after any batch
                sizes = {dynamic[0]: len(ids), dynamic[-1]: 0}
                found[name] = np.zeros([int(sizes.get(axis, dim)) for axis, dim in enumerate(spec.dims)])
            elif name in masks:
                found[name] = mask
            elif self.is_own(name, "position") and len(spec.dims) == 2:
                found[name] = np.maximum(np.cumsum(mask, axis=1) - 1, 0)
            elif "use_cache" in name.lower():
                found[name] = np.zeros((1,) * len(spec.dims))
        return {name: array.astype(self.inputs[name].dtype) for name, array in found.items()} | given

    def is_own(self, name: str, word: str) -> bool:
        """Not the encoder's."""
        name = name.lower()
        return word in name and "encoder" not in name and ("decoder" in name or "decoder" not in self.ids)

    def last_logits(self, results: Tensors) -> Array:
        logits = results[self.logits]
        return logits.reshape(len(logits), -1, logits.shape[-1])[:, -1]

    def next_inputs(self, inputs: Tensors, results: Tensors, tokens: Array) -> Tensors:
        """Without a cache, the new tokens join the old ones."""

        def extended(old: Array, column: Array) -> Array:
            return column if self.caches else np.concatenate([old, column], -1)

        following = {}
        for name, old in inputs.items():
            new = old
            if name == self.ids:
                new = extended(old, tokens[:, None])
            elif name in self.caches and results[self.caches[name]].size:  # a merged decoder repeats no cross cache
                new = results[self.caches[name]]
            elif "use_cache" in name.lower():
                new = np.ones_like(old)
            elif self.is_own(name, "position"):
                new = extended(old, old[..., -1:] + 1)
            elif self.is_own(name, "type"):
                new = extended(old, old[..., -1:])
            elif self.is_own(name, "mask"):
                new = self._grown_mask(old)
            following[name] = new.astype(old.dtype, copy=False)
        return following

    def _grown_mask(self, mask: Array) -> Array:
        """The new token sees what the last one saw, and itself."""
        seen = mask.max(axis=-1, keepdims=True) if mask.dtype.kind == "f" else np.ones_like(mask[..., -1:])
        if mask.ndim == 2:
            return np.concatenate([mask, seen], -1)
        if mask.dtype.kind != "f":
            seen = mask[..., -1:, -1:] + np.zeros_like(mask[..., -1:])  # what marks a position as seen
        row = np.concatenate([mask, seen], -1)[..., -1:, :]
        if self.caches:
            return row
        hidden = np.broadcast_to(mask[..., :1, -1:], seen.shape)
        return np.concatenate([np.concatenate([mask, hidden], -1), row], -2)


def _holds_floats(model: Model, output: str) -> bool:
    source = model.producers.get(output)
    return model.is_float(output) or bool(source and source.op_type == "Cast" and model.is_float(source.input[0]))


def _slot(name: str) -> frozenset[str]:
    """What `past_key_values.0.key` and `present.0.key` have in common."""
    words = re.findall(r"\d+|[a-z]+", re.sub("key_values?", "", name.lower()))
    words = [_ROLES.get(word, word) for word in words]
    return frozenset(word for word in words if word.isdigit() or word in ("key", "value", "encoder"))
