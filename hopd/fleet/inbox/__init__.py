"""What waits for a person: questions and notifications."""
