# yaml-language-server: $schema=../schemas/job.schema.json
# A decoder with a KV cache. Copy this beside your model, and correct the names.
model: decoder.onnx
# Prompts, which may leave the cache out, or recorded steps with short and long caches.
data: decoder-samples

# A size holds for every input that shares the named dimension, so one cache input stands for all. The mask's length
# follows as past plus new.
max_shapes: {input_ids: 1x32, past_key_values.0.key: 1x3x128x64}

accuracy:
  rollout: {steps: 16} # greedy decoding from each sample, on the engine's own cache
  outputs:
    logits: {token_agreement: 0.98, kl_divergence: 0.001}
    # The `present` outputs keep the default checks, which catch one wrong row in a long cache.
