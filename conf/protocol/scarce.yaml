defaults: [poster, _self_]
name: scarce
labels: 0.01
