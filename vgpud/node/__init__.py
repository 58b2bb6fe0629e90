"""The sole owner of the node's state: admit, release, recover, tick."""
