"""The layout of a row, the buffers that hold rows, and the TensorDict that is made of them."""
