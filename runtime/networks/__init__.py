"""Modules that users build networks from. Models saved with `torch.save` name them here, so they do not move."""
