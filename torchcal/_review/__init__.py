"""One page of HTML for the reviewer of a model."""
