defaults: [custom, _self_]
name: rscfed
target: twopfl_flwr.methods.rscfed.RSCFed
