"""The loss blows up and stays there."""
