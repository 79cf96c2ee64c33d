"""The Program: a list of calls on numbered slots, and the two things done with it here, running and costing."""
