"""One starter a file: its data, model, loss, metrics and prediction. Copy the closest one."""
