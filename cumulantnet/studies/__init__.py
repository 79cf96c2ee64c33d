"""The experiments of the thesis and the letter, behind `cumulantnet reproduce`."""
