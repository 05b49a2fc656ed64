"""The folder that an audited job gets first on its `PYTHONPATH`."""
