"""`pdserve bench kernels`"""
