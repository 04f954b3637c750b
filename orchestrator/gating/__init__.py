"""Gates: fitting them, holding them in actors, and turning their errors into routes.

Read in this order: `routes` (the records), `kinds` (the autoencoders), `router`, then `actors`.
"""
