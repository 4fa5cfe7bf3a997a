# @package _global_
defaults: [_base@model, _self_]
model: {name: timm-frozen, backbone: resnet18.a1_in1k, min_size: 112, adapt_input: true}
recipe:
  learning_rate: 0.01
  augment: false
