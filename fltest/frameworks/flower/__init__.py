"""Flower: `modern` is the Message API, `legacy` is flwr.server.strategy with NumPyClient."""
