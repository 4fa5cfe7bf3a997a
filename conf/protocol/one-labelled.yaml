defaults: [poster, _self_]
name: one-labelled
mix: [1, 0, 9]
alpha: 0.8
