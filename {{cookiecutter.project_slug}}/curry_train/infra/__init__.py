"""The machinery behind the commands. `cruft update` renews this folder, so you should seldom need to edit it.

Your code imports from the modules at this level: `task`, `preflight`, `findings`, `init`, `run` and `distributed`.
docs/layout.md says what each folder below does.
"""

__version__ = "2.0.0"  # of the template that this folder came from
