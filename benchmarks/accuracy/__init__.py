"""What tenants get against what they ask for. docs/accuracy.md has the method and the figures."""
