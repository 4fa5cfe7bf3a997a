# For tiny images this becomes model=compact.
defaults: [pretrained, _self_]
name: auto
