"""Drives the roles: placement, the work queue, staleness and restarts."""
