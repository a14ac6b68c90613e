"""`python -m search.launch`, the same command as `medsweep launch`."""

from search.cli.app import launch, run_app

if __name__ == "__main__":
    run_app("python -m search.launch", default=launch)
