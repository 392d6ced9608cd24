"""Seeds faults in three models, and counts how many verification catches."""
