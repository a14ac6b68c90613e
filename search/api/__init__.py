"""`search.run`: a launch from a script or a notebook."""
