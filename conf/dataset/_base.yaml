root: ~/.cache/twopfl
name: null
size: null
channels: null
classes: null
test: null
rounds: [10, 7, 5]
threshold_range: [0.5, 0.9]
mirror: false
shift: 0.07
warp: 0.0
adapt: false
