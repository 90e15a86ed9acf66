"""A regular package, or IPython 7's own `tests` would come before this one in its kernels."""
