"""The public datasets and `Loader`, which assemble pipelines, and bridges to other frameworks."""
