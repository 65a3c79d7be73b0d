# yaml-language-server: $schema=../schemas/job.schema.json
# One step of a decoder with a KV cache. Copy this beside your model, and correct the names.
model: decoder.onnx
# Record real steps: a prompt with an empty cache, and single tokens with short and long ones.
data: decoder-samples

# A size holds for every input that shares the named dimension, so one cache input stands for all. The mask's length
# follows as past plus new.
max_shapes: {input_ids: 1x32, past_key_values.0.key: 1x3x128x64}

accuracy:
  outputs:
    logits: {token_agreement: 0.98, kl_divergence: 0.001}
    # The `present` outputs keep the default checks, which catch one wrong row in a long cache.
