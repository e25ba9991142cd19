"""A project that uses django-tenants. Each tenant has its own table of groups."""
