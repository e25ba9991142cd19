"""Jobs and workflows that are dispatched by the clock."""
