"""Gates: fitting them, holding them, and reading their errors as routes and relatedness."""
