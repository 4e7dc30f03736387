"""What scripts that were written for JAGS talk to. `session.py` holds JAGS's semantics for all of them."""
