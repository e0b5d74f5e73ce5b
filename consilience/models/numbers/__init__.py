"""The fusion of sources that estimate one number: the fitted model, its learning, its cross-check and its export."""
