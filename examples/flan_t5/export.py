"""Write the encoder of flan-t5-small as t5.onnx, and four samples for it in samples/, in the current folder.

docs/tutorial.md goes on from here. Needs torch and transformers.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoTokenizer, T5EncoderModel

MODEL = "google/flan-t5-small"
TOKENS = 32

# Each batch becomes one sample. For your own model, take them from real traffic.
BATCHES = [
    [
        "Translate to German: The bakery on the corner opens at six.",
        "Summarize: The bridge was closed for repairs all week, so the buses took the long road around the lake.",
    ],
    [
        "Is this review positive or negative? The battery died after two days, and nobody answered my emails.",
        "What is 17 times 23?",
    ],
    [
        "Answer the question: Why does ice float on water?",
        "Correct the grammar: She don't know where the keys is.",
    ],
    [
        "Write a title for this story: A lighthouse keeper finds a map in a bottle and rows out at dawn.",
        "Thank you!",
    ],
]


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    Path("samples").mkdir(exist_ok=True)
    for index, batch in enumerate(BATCHES):
        inputs = tokenizer(batch, padding="max_length", truncation=True, max_length=TOKENS, return_tensors="np")
        np.savez(f"samples/{index}.npz", **inputs)

    names = ["input_ids", "attention_mask"]
    torch.onnx.export(
        T5EncoderModel.from_pretrained(MODEL).eval(),
        tuple(torch.from_numpy(inputs[name]) for name in names),
        "t5.onnx",
        input_names=names,
        output_names=["last_hidden_state"],
        opset_version=17,
        dynamo=False,
    )
    print(f"Wrote t5.onnx, and {len(BATCHES)} samples in samples/")


if __name__ == "__main__":
    main()
