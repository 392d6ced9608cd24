"""What every stage shares. Nothing here imports a stage, the driver or a framework."""
