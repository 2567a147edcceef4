"""What a run would do and cost, estimated from a few blocks before it starts."""
