"""Runs Tuneyard from a clone: `python tune_main.py --help`."""

from tuneyard.cli.main import main

if __name__ == "__main__":
    main()
