"""Running inside the caller's process: restoring its state, importing its code, hiding secrets."""

# A variable and its value. Without it, each of NumPy's idle threads keeps a core busy for a while.
NO_SPINNING = "OPENBLAS_THREAD_TIMEOUT", "4"
