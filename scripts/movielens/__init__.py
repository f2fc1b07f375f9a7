"""A rating model and a retrieval model, and the MovieLens ratings that they learn from."""
