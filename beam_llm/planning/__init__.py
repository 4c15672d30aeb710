"""What a job would cost, found without an engine."""
