"""Scheduling: selects the next trial to train, using only the state stored in the study."""
