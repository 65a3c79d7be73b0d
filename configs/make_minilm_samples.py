"""Write the samples of minilm.yaml, and show how to make your own. Needs the `benchmarks` extra."""

from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

BATCHES = [
    [
        "How do I reset my password?",
        "The train to the airport leaves every twenty minutes from platform four, except on public holidays.",
        "Order #88213 arrived damaged, and I would like a refund of $42.50.",
        "Photosynthesis turns light, water and carbon dioxide into sugar and oxygen.",
    ],
    ["Thanks!"],
    [
        "After three dry summers the reservoir stood at a fifth of its capacity, so the council banned garden hoses,"
        " closed the outdoor pools and asked the two largest breweries to move part of their production north.",
        "best pizza near me open late",
    ],
    [
        "TypeError: cannot read properties of undefined (reading 'length')",
        "She tuned the violin, waited for the hall to fall silent, and began with the slow movement.",
        "Où se trouve la gare la plus proche ?",
        "Interest rates rose by 0.25 points in March, the ninth increase in a row.",
    ],
]

if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    for index, batch in enumerate(BATCHES):
        inputs = tokenizer(batch, padding=True, return_tensors="np")
        np.savez_compressed(Path(__file__).parent / "minilm-samples" / f"{index}.npz", **inputs)
