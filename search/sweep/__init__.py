"""The contents of a sweep directory, and the code that reads and writes them."""
