"""A training project that checks itself before its first optimizer step."""
