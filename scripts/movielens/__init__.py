"""A rating model, and the MovieLens ratings that it learns from."""
