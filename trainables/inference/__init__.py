"""Predicting masks and scores for whole scans, and their Dice, HD95 and surface Dice."""
