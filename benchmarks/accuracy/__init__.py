"""Shares got against shares asked. docs/accuracy.md has the method and the figures."""
