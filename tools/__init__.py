"""Building and checking the project itself. None of this is installed."""
