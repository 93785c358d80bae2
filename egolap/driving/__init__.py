"""Driving a robot in the terms of its recordings: its own observations in, and its own targets out."""
