"""The state and the param groups of other libraries, in our terms."""
