"""The admin socket and its client, and the metrics and health routes."""
