"""Read images and layers as volumes, and write images and tables atomically."""
