defaults: [_base, _self_]
name: pretrained
backbone: vit_small_patch14_dinov2.lvd142m
min_size: 168
adapt_input: true
tuned_blocks: 0
block_rate: 0.002
