"""Export the benchmark models and write samples of real text for them.

    python benchmarks/make_models.py FOLDER [NAME ...]

Needs the `benchmarks` extra. The text is the Python language reference that ships with CPython.
"""

import argparse
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer, T5EncoderModel

SAMPLES = 8


def passages():
    """Prose of mixed length, so that every batch holds both full and padded rows."""
    words = " ".join(topics[key] for key in sorted(topics)).split()
    words = [word for word in words if any(letter.isalpha() for letter in word)]
    random = np.random.default_rng(0)
    while True:
        start = random.integers(len(words) - 256)
        yield " ".join(words[start : start + random.integers(30, 256)])


def write_samples(folder, tokenizer, batch_sizes, length):
    folder.mkdir(exist_ok=True)
    text = passages()
    for index, batch_size in enumerate(batch_sizes):
        batch = [next(text) for _ in range(batch_size)]
        arrays = tokenizer(batch, padding="max_length", truncation=True, max_length=length, return_tensors="np")
        np.savez(folder / f"{index}.npz", **arrays)


class HiddenStates(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def t5(folder):
    """The flan-t5-small encoder, static at 8x256. Plain fp16 silently zeroes its rows."""
    name = "google/flan-t5-small"
    write_samples(folder / "t5-samples", AutoTokenizer.from_pretrained(name), [8] * SAMPLES, 256)
    sample = dict(np.load(folder / "t5-samples" / "0.npz"))
    torch.onnx.export(
        HiddenStates(T5EncoderModel.from_pretrained(name)).eval(),
        (torch.from_numpy(sample["input_ids"]), torch.from_numpy(sample["attention_mask"])),
        folder / "t5.onnx",
        input_names=["input_ids", "attention_mask"],
        output_names=["last_hidden_state"],
        opset_version=17,
        dynamo=False,
    )


def minilm(folder):
    """all-MiniLM-L6-v2 as published, with batches of 1 to 16 and 256 tokens. It is healthy in fp16."""
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "minilm.onnx")
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    write_samples(folder / "minilm-samples", tokenizer, [8, 1, 16, 8, 8, 4, 8, 2], 256)


MAKERS = {maker.__name__: maker for maker in (t5, minilm)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MAKERS), help=f"any of {', '.join(MAKERS)}")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for model_name in arguments.names:
        MAKERS[model_name](arguments.folder)
