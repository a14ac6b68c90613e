"""Simulated searches and confirmations, whose true scores are known."""
