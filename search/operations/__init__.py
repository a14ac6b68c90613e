"""The use cases behind the commands and `search.run`. They emit events and return results."""
