"""How a rank ends: by an exit, by a crash, or as a forked child."""
