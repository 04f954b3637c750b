"""The default kind of gate. `gate` has its class, and the other modules have its maths."""
