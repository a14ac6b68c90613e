"""The body of each command. `search.cli.app` declares the flags, and imports these lazily."""
