"""`screen`: a study of any size, boiled down to what a planner decides by."""
