# @package _global_
defaults: [_base@model, _self_]
model: {name: timm, backbone: resnet18.a1_in1k, min_size: 64, adapt_input: true}
# Gentle steps, which keep what the backbone knows.
recipe:
  learning_rate: 0.01
  optimiser: {orthogonal_rate: 0}
