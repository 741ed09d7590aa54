"""The built-in checks, by topic. Each is a short function that reads the probe and yields findings."""
