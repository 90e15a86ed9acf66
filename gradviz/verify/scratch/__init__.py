"""What runs inside the scratch process."""
