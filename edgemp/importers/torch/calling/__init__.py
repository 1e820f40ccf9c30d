"""Find out how a model must be called so that it runs and shows all of its dropout."""
