"""NaN or Inf did damage: where they were born, and why."""
