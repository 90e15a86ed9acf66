"""Something that the program froze still changes."""
