"""`pdserve bench router`"""
