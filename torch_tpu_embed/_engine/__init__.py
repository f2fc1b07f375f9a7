"""The state of a set of tables: storage, slots, rates, capacity, pending gradients, deferred errors."""
