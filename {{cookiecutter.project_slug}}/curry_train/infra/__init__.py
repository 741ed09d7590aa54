"""Preflight, initialization and run plumbing. Imports neither Hydra nor the tasks, so it can be copied anywhere."""
