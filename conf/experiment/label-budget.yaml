# The price of labelling. Budgets are shares of the training set.
- protocol=scarce protocol.labels=0.001,0.003,0.01,0.03,0.1 method=2pfl,labels-only seed=0,1,2
- protocol=scarce method=ideal seed=0,1,2
