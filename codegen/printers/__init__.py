"""From a listing to the text of a module."""
