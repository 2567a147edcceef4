"""What is computed from finished results."""
