"""The server side of the federation."""

from twopfl_flwr.strategy.strategy import TwoPFL

__all__ = ["TwoPFL"]
