# Every method takes the same steps of the same size, and the report shows the CPU time of each.
- protocol=one-labelled,all-partial method=2pfl,labels-only,fixmatch,rscfed,cbafed,sage seed=0,1,2
