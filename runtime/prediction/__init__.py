"""`predict`: the cheapest way to a stated error, among sampling and the expansions."""
