"""The engine file, the schema of its plans, and the errors. Needs NumPy alone."""
