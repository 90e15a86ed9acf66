"""An optimizer is made anew, and loses its moments."""
