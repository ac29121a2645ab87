"""The page, plots and drawing that both reports share."""
