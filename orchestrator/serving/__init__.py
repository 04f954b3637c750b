"""The ensemble over HTTP, on Ray Serve.

A request goes from `http.routes` to `service`, then through `batcher` to the Predictor. `replica`
puts those together, `app` makes the Serve deployment, and `server` runs it.
"""
