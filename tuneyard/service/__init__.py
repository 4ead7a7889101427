"""Searches that run without their user: detached, as Ray jobs, and steered from elsewhere."""
