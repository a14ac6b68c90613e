"""The statistical model of a race.

A race gives extra runs to the configurations that may still be best, so configurations have unequal
numbers of runs.
"""
