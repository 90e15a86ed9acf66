"""The edits that rules offer: one file per kind, and the rewrites that several kinds share."""
