"""Symbolic shapes. Whatever stands in `value.shape` holds for every input the model accepts."""

from irconv.core.shapes.inference import ShapeError, infer_model, infer_node

__all__ = ["ShapeError", "infer_model", "infer_node"]
