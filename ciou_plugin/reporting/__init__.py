"""Tables, plots, drawn detections and the HTML page."""
