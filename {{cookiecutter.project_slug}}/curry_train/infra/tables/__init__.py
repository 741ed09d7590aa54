"""Tables as people save them. `files` finds the cells, and `columns` says what they mean."""
