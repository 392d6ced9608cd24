"""Runs training steps of a source or a built module, for the verification of trainable builds."""
