"""The tensor subclasses through which torch sees a stored table and its row gradient."""
