# yaml-language-server: $schema=../schemas/job.schema.json
# all-MiniLM-L6-v2, a sentence encoder. The model (90 MB) is fetched from the Hugging Face Hub on first use.
format: 1
model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
data: minilm-samples  # written by make_minilm_samples.py

# Sizes of named dimensions also apply to attention_mask and token_type_ids.
min_shapes: {input_ids: 1x4}
opt_shapes: {input_ids: 4x32}
max_shapes: {input_ids: 8x128}

# With a GPU, a target picks the most accurate policy that meets it instead of the fastest.
# target_latency: 1ms

accuracy:
  outputs:
    # Metrics named here replace the default checks, so those are named too.
    last_hidden_state: {pooled_cosine: 0.9999, tensor_error: 0.01, row_error: 0.15}
