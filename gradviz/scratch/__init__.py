"""The program that a verification starts: it runs the user's code again, and reports what it saw."""
