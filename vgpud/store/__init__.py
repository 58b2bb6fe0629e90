"""Tenants on disk: records, policies, ledgers and the installed shim."""
