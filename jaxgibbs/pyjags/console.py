"""The name under which pyjags scripts catch a fault in a model."""

from jaxgibbs.errors import ModelError

JagsError = ModelError
