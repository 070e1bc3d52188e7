"""Turn anything a user brings into validated blocks of rows."""
