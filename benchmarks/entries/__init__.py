"""A Django app with the one model that the `orm` workload writes."""
