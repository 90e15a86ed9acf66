"""The searches that several kinds share, and the names, words and pictures that show their results."""
