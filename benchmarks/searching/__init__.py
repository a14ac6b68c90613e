"""How much compute each search needs for the same answer, on recorded learning curves."""
