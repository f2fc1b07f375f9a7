"""The modules and `convert`: thin, with no arithmetic of their own."""
