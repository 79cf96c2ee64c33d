"""From samples to statistics."""
