"""Export the benchmark models, and write samples and a job file for each.

    python benchmarks/make_models.py FOLDER [NAME ...]

Needs the `benchmarks` extra, and Debian's espeak-ng and tuxpaint-stamps-default.
"""

import argparse
import shutil
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import transformers
import yaml
from data import SPEECH_RATE, passages, photographs, utterances
from huggingface_hub import hf_hub_download

SAMPLES = 8
TOKENS = 256


class NamedOutputs(torch.nn.Module):
    def __init__(self, model, input_names, output_names):
        super().__init__()
        self.model, self.input_names, self.output_names = model, input_names, output_names

    def forward(self, *inputs):
        outputs = self.model(**dict(zip(self.input_names, inputs, strict=True)))
        return tuple(outputs[name] for name in self.output_names)


def write_job(path, samples, **job):
    """Samples beyond the first eight get a job of their own, which no tool searches on."""
    for name, part in {path.stem: samples[:SAMPLES], f"{path.stem}-fresh": samples[SAMPLES:]}.items():
        folder = path.with_name(f"{name}-samples")
        for index, sample in enumerate(part):
            folder.mkdir(exist_ok=True)
            np.savez(folder / f"{index}.npz", **sample)
        if part:
            path.with_name(f"{name}.yaml").write_text(yaml.safe_dump({"model": path.name, "data": folder.name} | job))


def export(path, model, samples, *, opset=17, outputs=("last_hidden_state",), dynamic_axes=None, **job):
    """With the shapes of the first sample, but for `dynamic_axes`."""
    write_job(path, samples, **job)
    names = list(samples[0])
    torch.onnx.export(
        NamedOutputs(model.float(), names, outputs).eval(),
        tuple(map(torch.from_numpy, samples[0].values())),
        path,
        input_names=names,
        output_names=list(outputs),
        dynamic_axes=dynamic_axes,
        opset_version=opset,
        dynamo=False,
    )


def pretrained(name, **options):
    return transformers.AutoModel.from_pretrained(name, attn_implementation="eager", **options)


def token_samples(name, batch_sizes=(8,) * SAMPLES):
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(name), passages()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": "max_length", "truncation": True, "max_length": TOKENS, "return_tensors": "np"}
    return [dict(tokenizer(list(islice(text, size)), **options)) for size in batch_sizes]


def causal_samples(name):
    """Causal models export only when given a ready additive mask."""
    samples = token_samples(name)
    for sample in samples:
        keep = np.tri(TOKENS, dtype=bool) & (sample["attention_mask"][:, None, None] > 0)
        sample["attention_mask"] = np.where(keep, 0, np.finfo(np.float32).min).astype(np.float32)
    return samples


def image_samples(name, batch_size):
    processor, pictures = transformers.AutoImageProcessor.from_pretrained(name), photographs()
    return [dict(processor(list(islice(pictures, batch_size)), return_tensors="np")) for _ in range(SAMPLES)]


def t5(path):
    name = "google/flan-t5-small"
    export(path, transformers.T5EncoderModel.from_pretrained(name), token_samples(name))


def whisper(path):
    """Opset 14 has no LayerNormalization, so each norm is spelled out."""
    name = "openai/whisper-tiny"
    features, speech = transformers.WhisperFeatureExtractor.from_pretrained(name), utterances()
    options = {"sampling_rate": SPEECH_RATE, "return_tensors": "np"}
    samples = [dict(features(list(islice(speech, 2)), **options)) for _ in range(2 * SAMPLES)]
    export(path, pretrained(name).encoder, samples, opset=14)


def smollm2(path, **options):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    export(path, pretrained(name, use_cache=False, **options), causal_samples(name))


def smollm2_12(path):
    """Its first 12 of 30 layers."""
    smollm2(path, num_hidden_layers=12)


class DecoderStep(torch.nn.Module):
    """With the inputs and outputs of Optimum's export."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        places = torch.arange(attention_mask.shape[1])
        keep = (places <= places[past[0].shape[2] :, None]) & (attention_mask[:, None, None] > 0)
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        mask = torch.where(keep, 0.0, torch.finfo(torch.float32).min)
        result = self.model(input_ids, mask, position_ids, cache)
        return result.logits, *(
            tensor for layer in result.past_key_values.layers for tensor in (layer.keys, layer.values)
        )


def decoder(path, layers=4):
    """The first layers of SmolLM2 with a KV cache. The samples are prompts, and a rollout makes the later steps."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, attn_implementation="eager", num_hidden_layers=layers
    )
    prompts = [sample["input_ids"][:, : 4 + 4 * index] for index, sample in enumerate(token_samples(name, [1] * 8))]
    samples = [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": np.arange(ids.size)[None]}
        for ids in prompts
    ]
    write_job(path, samples, max_shapes="past_key_values.0.key:1x3x480x64", accuracy={"rollout": {"steps": 32}})
    parts = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    inputs = {"input_ids": {1: "new"}, "attention_mask": {1: "total"}, "position_ids": {1: "new"}}
    inputs |= {f"past_key_values.{part}": {2: "past"} for part in parts}
    outputs = {"logits": {1: "new"}} | {f"present.{part}": {2: "total"} for part in parts}
    ids, past = torch.ones(1, 5, dtype=torch.long), [torch.zeros(1, 3, 2, 64) for _ in parts]
    torch.onnx.export(
        DecoderStep(model.float()).eval(),
        (ids[:, 2:], ids, torch.arange(2, 5)[None], *past),
        path,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=inputs | outputs,
        opset_version=17,
        dynamo=False,
    )


def minilm(path):
    """As published, with batches of 1 to 16."""
    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    write_job(path, token_samples("sentence-transformers/all-MiniLM-L6-v2", [8, 1, 16, 8, 8, 4, 8, 2]))


def resnet50(path):
    name = "microsoft/resnet-50"
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    accuracy = {"outputs": {"logits": {"top1_agreement": 0.9}}}
    export(path, model, image_samples(name, 32), outputs=["logits"], precisions="fp16,best", accuracy=accuracy)


def distilgpt2(path):
    name = "distilbert/distilgpt2"
    export(path, pretrained(name, use_cache=False), causal_samples(name), opset=14)


def dinov2(path):
    name = "facebook/dinov2-small"
    export(path, pretrained(name), image_samples(name, 8), opset=14)


def wav2vec2(path):
    """Clips of 3 to 12 s, timed at 8 s."""
    name = "facebook/wav2vec2-base-960h"
    features, speech = transformers.AutoFeatureExtractor.from_pretrained(name), utterances()
    clips = [next(speech)[: seconds * SPEECH_RATE] for seconds in (8, 3, 12, 5, 8, 10, 6, 8) * 2]
    samples = [dict(features(clip, sampling_rate=SPEECH_RATE, return_tensors="np")) for clip in clips]
    model = transformers.AutoModelForCTC.from_pretrained(name, attn_implementation="eager")
    axes = {"input_values": {1: "samples"}, "logits": {1: "frames"}}
    export(path, model, samples, outputs=["logits"], dynamic_axes=axes, opt_shapes=f"input_values:1x{8 * SPEECH_RATE}")


def detr(path):
    name = "facebook/detr-resnet-50"
    processor, pictures = transformers.AutoImageProcessor.from_pretrained(name), photographs()
    options = {"size": {"height": 640, "width": 640}, "return_tensors": "np"}
    samples = [{"pixel_values": processor(next(pictures), **options)["pixel_values"]} for _ in range(2 * SAMPLES)]
    model = transformers.AutoModelForObjectDetection.from_pretrained(name, attn_implementation="eager")
    export(path, model, samples, outputs=["logits", "pred_boxes"])


def swin(path):
    name = "microsoft/swin-tiny-patch4-window7-224"
    export(path, pretrained(name), image_samples(name, 8))


def mpnet(path):
    name = "sentence-transformers/all-mpnet-base-v2"
    export(path, pretrained(name), token_samples(name))


def albert(path):
    name = "albert/albert-base-v2"
    export(path, pretrained(name), token_samples(name))


def bart(path):
    """The first 4 of its encoder's 12 layers."""
    name = "facebook/bart-large-mnli"
    export(path, pretrained(name, encoder_layers=4, decoder_layers=1).encoder, token_samples(name))


TEXT_MODELS = t5, smollm2, smollm2_12, decoder, minilm, distilgpt2, mpnet, albert, bart
MAKERS = {maker.__name__: maker for maker in (*TEXT_MODELS, whisper, wav2vec2, resnet50, dinov2, detr, swin)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(MAKERS), help=f"any of {', '.join(MAKERS)}")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for model_name in arguments.names:
        MAKERS[model_name](arguments.folder / f"{model_name}.onnx")
