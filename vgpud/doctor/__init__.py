"""Checks a node, proves that limits hold on it, and measures what the controller assumes."""
