"""What the two host frameworks share: the protocol, finding a host, the recipes, and the policy of a swap."""
