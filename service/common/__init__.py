"""Settings, names and helpers that every other folder of the service uses."""
