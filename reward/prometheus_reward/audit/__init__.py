"""Can this judge be trusted as a reward? Measurements on the user's rows, findings, and a report."""
