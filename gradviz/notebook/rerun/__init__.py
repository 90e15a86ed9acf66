"""What has to run again, after a fix is applied, before the same kernel trains with it."""
