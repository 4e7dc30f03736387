"""The intermediate form: a graph of flat arrays, with its algebra, its analyses and its evaluation. Knows no BUGS."""
