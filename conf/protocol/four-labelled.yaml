defaults: [poster, _self_]
name: four-labelled
mix: [4, 0, 6]
alpha: 0.1
