"""Read or make model inputs, and settle their shape range."""
