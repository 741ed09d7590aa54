"""Tasks: each holds a problem's data, model, loss, metrics and prediction. Copy the closest starter."""
