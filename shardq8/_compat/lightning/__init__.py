"""Lightning's private names, by subject. A new release of Lightning is checked against these."""
