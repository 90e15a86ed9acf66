"""How fixes are tried, and the edits that several kinds offer."""
