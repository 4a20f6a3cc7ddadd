"""Plain functions that learners call: actors, gradients, returns and optimizers."""
