"""Expert episodes and the pairs made from them."""
