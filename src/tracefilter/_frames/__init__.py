"""Which frames are the user's, and stacks as plain records."""
