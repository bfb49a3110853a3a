"""From a call to a program: selection, placement and assembly."""
