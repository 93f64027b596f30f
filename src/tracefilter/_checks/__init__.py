"""The check primitive, and the ways by which a failure leaves a program."""
