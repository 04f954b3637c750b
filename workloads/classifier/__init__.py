"""The classifier that images and texts share: class statistics, heads, adapters and families.

A modality subclasses `ClassifierWorkload`, and brings a `Reader` and a `Backbone`.
"""
