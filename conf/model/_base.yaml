backbone: null
min_size: null
target: null
arguments: {}
