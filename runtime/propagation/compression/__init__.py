"""The factors of order 3 in deep networks, cut down to what later layers can still see of them."""
