"""A regular package, since flopscope installs one of the same name that would hide a bare folder."""
