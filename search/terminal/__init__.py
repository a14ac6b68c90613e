"""Terminal output for the command line and for `search.run`. No other package prints."""
