"""From a winner to a policy file, and from a policy file to a plan."""
