"""Runs the source and the written files in child processes, and compares what they give."""

from irconv.verification.result import Settings, Verification
from irconv.verification.verifier import Verifier
from irconv.verification.workers import sharing_workers

__all__ = ["Settings", "Verification", "Verifier", "sharing_workers"]
