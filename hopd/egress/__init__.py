"""Everything that leaves a box: the egress policy, the TCP relay, the model gateway and webhooks."""
