"""The step, the data that feeds it, validation, and the bookkeeping between them."""
