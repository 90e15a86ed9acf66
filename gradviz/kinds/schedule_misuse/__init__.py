"""A scheduler is stepped at the wrong rate, or watches its metric the wrong way."""
