"""Many builds from one manifest, each in its own process, here or on a Dask cluster."""
