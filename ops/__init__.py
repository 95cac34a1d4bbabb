"""Operations on single tensors, and the files that store them."""
