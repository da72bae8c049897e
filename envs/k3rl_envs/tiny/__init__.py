"""Three generated task families that a model of under a million parameters can learn."""
