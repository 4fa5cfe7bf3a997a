defaults: [_base, _self_]
source: medmnist
name: breastmnist
size: 28
rounds: [10, 5, 7]
# By subset: left and right tell organs apart, but not cells.
mirror: null
