"""From a recipe to the text of a module."""
