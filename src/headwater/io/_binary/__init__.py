"""Arrays and audio."""
