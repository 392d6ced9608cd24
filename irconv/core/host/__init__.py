"""Running inside the caller's process: restoring its state, importing its code, hiding secrets."""
