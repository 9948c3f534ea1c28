"""A stand-in for AWS's training operator."""
