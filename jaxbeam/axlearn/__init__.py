"""axlearn's decoding interface, on jaxbeam's engine."""

from jaxbeam.axlearn import decoder, decoding, logit_modifiers

__all__ = ["decoder", "decoding", "logit_modifiers"]
