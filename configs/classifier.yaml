# yaml-language-server: $schema=../schemas/job.schema.json
# An image classifier such as ResNet-50. Copy this beside your model, and correct the names.
model: classifier.onnx
data: classifier-samples  # preprocessed batches of real images; INT8 is calibrated on them

precisions: [tf32, best]  # `best` mixes fp16, bf16 and INT8 per layer
max_shapes: {pixel_values: 32x3x224x224}

accuracy:
  outputs:
    # INT8 moves logits by more than the default 1%, so judge the decisions instead.
    logits: {top1_agreement: 0.95, topk_agreement: 0.9, k: 5}

never_int8: ['*classifier*']  # node patterns; `always_fp32` works alike
report: classifier.html
