"""`make acceptance`: tries our assumptions about AWS's training operator on a real cluster."""
