"""The files of TensorFlow Datasets, in which RLDS is kept, read without TensorFlow."""
