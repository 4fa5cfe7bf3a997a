"""Secure aggregation, by SecAgg+ (Bonawitz et al., 2017; Bell et al., 2020).

A sum takes four exchanges: the sites advertise fresh keys, share their secrets with their
neighbours, send their masked inputs, and help to unmask the sum of those that arrived.
"""
