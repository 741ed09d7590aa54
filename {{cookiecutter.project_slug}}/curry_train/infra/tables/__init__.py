"""Tables as people save them. `files` finds the cells, `columns` says what they mean, and `features` makes tensors."""
