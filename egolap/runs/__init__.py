"""Run folders: settings, the lock, metrics, rollouts and status."""
