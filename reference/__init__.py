"""What counts as correct: block formats, float64 ops and their error bounds."""
