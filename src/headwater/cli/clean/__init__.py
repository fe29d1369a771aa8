"""`headwater clean`: remove the artefacts from each recording of a study."""
