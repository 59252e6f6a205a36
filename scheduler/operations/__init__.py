"""What the Client does that takes more than one call to the store."""
