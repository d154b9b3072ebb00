"""What the service reports about itself: logs, metrics, the journals, and the reasons for cache misses."""
