# The poster's table.
- method=2pfl,labels-only,ideal,fedavg,pl-fl,lpl-fl seed=0,1,2
