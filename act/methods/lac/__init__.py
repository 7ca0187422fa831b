"""LAC (arXiv 2506.06376): an agent weighs its likeliest actions by their imagined futures."""
