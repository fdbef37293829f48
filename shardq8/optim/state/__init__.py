"""One parameter's optimizer state: as a step holds it, as users see it, and as it was saved."""
