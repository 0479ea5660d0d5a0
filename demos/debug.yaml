# samebits train --debug-config demos/debug.yaml --log-dir logs
watch_every_layer:
  enabled: True
  layers:
    layer_name_regex_pattern: ^layers
  transformer_engine:
    LogTensorStats:
      enabled: True
      stats: [mean, std, cur_amax, dynamic_range]
      tensors: [activation, weight, gradient]
    LogFp8TensorStats:
      enabled: True
      stats: [underflows%, mse, mxfp8_underflows%]
      tensors: [activation, weight, gradient]
    LogTensorDigest:
      enabled: True
