"""One reader for each value of `data.dataset`."""
