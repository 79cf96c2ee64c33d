"""Files of data, statistics and models. The readers of data load no torch."""
