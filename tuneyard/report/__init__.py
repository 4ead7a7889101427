"""What is said and drawn about a search, in the terminal and in `report.html`."""
