"""Scoring language actions against demonstrated motion."""
