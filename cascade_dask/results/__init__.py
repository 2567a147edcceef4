"""The output folder: its claim, masks, labels, table and summary, and how a result is read and drawn."""
