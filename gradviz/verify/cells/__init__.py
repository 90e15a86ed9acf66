"""Which of a notebook's cells, and which parts of them, a verification runs again."""
