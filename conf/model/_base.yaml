backbone: null
min_size: null
tuned_blocks: 0
block_rate: null
target: null
arguments: {}
