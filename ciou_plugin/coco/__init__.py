"""Reading and checking COCO data sets, AP and AR, and generated images. Imports neither torch nor a host."""
