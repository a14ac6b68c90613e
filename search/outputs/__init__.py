"""The files that summarise a sweep. Each can be regenerated from the study."""
