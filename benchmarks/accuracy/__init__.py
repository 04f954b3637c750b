"""How accurately a stream of tasks is learned, beside other methods on the same backbone."""
