"""Where a command may write, what it may replace, and how a file is put in place whole."""
