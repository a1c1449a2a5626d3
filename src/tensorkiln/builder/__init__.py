"""From a model to an engine. `pipeline` holds the steps; importing this package imports none of them."""
