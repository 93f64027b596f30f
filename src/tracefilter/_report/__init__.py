"""What a failed check reports, as records and as plain text."""
