"""What the frameworks leave out of a checkpoint, and the fingerprint by which a resume is checked."""
