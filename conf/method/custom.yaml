name: custom
reveal_labels: false
target: null
arguments: {}
