"""The classical models of `ai.onnx.ml`, as scikit-learn and XGBoost export them."""
