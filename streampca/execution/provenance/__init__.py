"""Recording which rows were read: fingerprints, version tokens and the manifest."""
