defaults: [custom, _self_]
name: cbafed
target: twopfl_flwr.methods.cbafed.CBAFed
