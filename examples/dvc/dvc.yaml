stages:
  # Stands for your training: any stage that writes a model.
  train:
    cmd: python train.py ${seed} model.onnx
    deps:
      - train.py
    outs:
      - model.onnx

  convert:
    cmd: irconv build model.onnx --target torch --output built
    deps:
      - model.onnx
    outs:
      # DVC deletes a stage's outputs before it runs. With `persist` it leaves them to irconv,
      # which keeps the earlier build if this one fails, and refuses to replace edited files.
      - built:
          persist: true
