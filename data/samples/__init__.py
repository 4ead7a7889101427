"""The embedded data sets. README.md credits them."""
