"""What is known about operators: their schemas, families, geometry and limits, and irconv's own."""
