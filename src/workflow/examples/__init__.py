"""Two small apps: `documents` and `orders`."""
