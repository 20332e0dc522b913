"""Starting the judge under vLLM."""
