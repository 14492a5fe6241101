"""What all methods share: the fitted model, the detector around it, calibration, reasons and model files."""
