"""Drawing records with rich and as HTML."""
