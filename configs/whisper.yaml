# yaml-language-server: $schema=../schemas/job.schema.json
# Whisper tiny, whose encoder overflows in plain fp16. Its two models (150 MB) are fetched on first use.
format: 1
model: hf://Xenova/whisper-tiny/onnx/encoder_model.onnx
decoder: hf://Xenova/whisper-tiny/onnx/decoder_model_merged.onnx
task: speech

# Four sentences, read by Piper's voice of the public-domain LJ Speech data set. Use a few dozen clips of your own.
data: whisper-clips
accuracy:
  transcripts: {max_tokens: 32}  # enough for these short clips

precisions: [fp16]  # with fp32 for the layers that need it
